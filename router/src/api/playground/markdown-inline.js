// Parses the text of one Markdown block into a tree, in time that is linear in its length.
// A tree's node is a string or an `element`. HTML and LaTeX are not interpreted: they stay as they were written.

// Markup that is nested deeper than this stays text, which bounds both the recursion and the depth of the page.
const MAX_NESTING = 12;
const LINK_PROTOCOLS = ["http:", "https:", "mailto:"];

// No pattern here may scan far ahead and then fail from many starting points.
// Those with no named group match mathematics, which stays as it was written.
const INLINE_TOKEN = new RegExp(
  [
    /\\\((?:(?!\\[()])[^]){1,2000}\\\)|\\\[(?:(?!\\[[\]])[^]){1,2000}\\\]|\$\$[^$]+\$\$/,
    // As in Pandoc, a formula's dollars have no space on the inside and no word after, which tells it from prices.
    /\$(?!\s)[^$`\n]{1,2000}(?<!\s)\$(?!\w)/,
    // Models multiply with stars far more often than they stress part of a word: 2*3*4 must not show as 234.
    /(?<=[a-zA-Z\d)])(?:\*(?=[a-zA-Z\d(])|\*\*(?=\d))/,
    /\\(?<escaped>[!-/:-@[-`{-~\n])/,
    /(?<backticks>`+)/,
    /(?<delimiters>\*+|_+|~~+)/,
    /(?<openBracket>!?\[)/,
    /(?<closeBracket>\])/,
    /<(?<autolink>(?:https?|mailto):[^\s<>]+)>/,
    /(?<url>\bhttps?:\/\/(?:[\w./?#=&%+~:@!,;-]|\([\w-]*\)){0,2000}(?:[a-zA-Z\d/=]|\([\w-]*\)))/,
  ]
    .map((pattern) => pattern.source)
    .join("|"),
  "g",
);
const LINK_DESTINATION = /\(((?:[^\s()]|\([^\s()]*\)){1,2000})(?: +"[^"]*")?\)/y;
const PUNCTUATION = /[\p{P}\p{S}]/u;
// Chinese, Japanese and Korean put no space around emphasis, so their letters count as a word's boundary.
const WORD_BOUNDARY = /[\s\p{P}\p{S}\p{sc=Han}\p{sc=Hiragana}\p{sc=Katakana}\p{sc=Hangul}]/u;

function element(tag, children = [], attributes = {}) {
  const depth = 1 + children.reduce((deepest, child) => Math.max(deepest, child.depth ?? 0), 0);
  return { tag, children, attributes, depth };
}

// Returns the attributes of a link, or null unless the address is absolute and its protocol is safe.
function linkAttributes(address) {
  if (!URL.canParse(address)) return null;
  const { protocol, href } = new URL(address);
  return LINK_PROTOCOLS.includes(protocol) ? { href, title: href, target: "_blank", rel: "noopener noreferrer" } : null;
}

// CommonMark's rule for whether a run of delimiters belongs to the character `inside`.
function isFlanking(inside, outside) {
  return /\S/.test(inside) && (!PUNCTUATION.test(inside) || WORD_BOUNDARY.test(outside));
}

class InlineParser {
  #text;
  #position = 0;
  #nodes = [];
  // For each kind of markup, the openers that are not yet closed. An opener's `index` is that of its text in #nodes.
  #openers = { "*": [], _: [], "~": [], "[": [] };
  // For each length, the positions of the runs of backticks that lie ahead, the nearest last.
  #backtickRuns = new Map();

  constructor(text) {
    this.#text = text;
    for (const { 0: run, index } of [...text.matchAll(/`+/g)].reverse()) {
      if (!this.#backtickRuns.has(run.length)) this.#backtickRuns.set(run.length, []);
      this.#backtickRuns.get(run.length).push(index);
    }
  }

  parse() {
    while (true) {
      INLINE_TOKEN.lastIndex = this.#position;
      const token = INLINE_TOKEN.exec(this.#text);
      this.#nodes.push(this.#text.slice(this.#position, token?.index));
      if (!token) return joinText(this.#nodes);
      this.#position = INLINE_TOKEN.lastIndex;
      const { escaped, backticks, delimiters, openBracket, closeBracket, autolink, url } = token.groups;
      if (backticks) this.#code(backticks);
      else if (delimiters) this.#emphasis(delimiters);
      else if (openBracket) this.#open("[", openBracket);
      else if (closeBracket) this.#link();
      else if (autolink ?? url) this.#address(autolink ?? url);
      else this.#nodes.push(escaped ?? token[0]);
    }
  }

  #open(kind, text, details = {}) {
    this.#openers[kind].push({ index: this.#nodes.length, ...details });
    this.#nodes.push(text);
  }

  // Moves the nodes after the opener into a new element. Openers among them can no longer be closed.
  #close(opener, tag, attributes) {
    const node = element(tag, joinText(this.#nodes.splice(opener.index + 1)), attributes);
    const lastKept = node.depth < MAX_NESTING ? opener.index : -1;
    for (const openers of Object.values(this.#openers)) {
      while (openers.at(-1)?.index > lastKept) openers.pop();
    }
    this.#nodes.push(node);
    return node;
  }

  #code(backticks) {
    const runs = this.#backtickRuns.get(backticks.length) ?? [];
    while (runs.at(-1) < this.#position) runs.pop();
    if (!runs.length) {
      this.#nodes.push(backticks);
      return;
    }
    const code = this.#text.slice(this.#position, runs.at(-1)).replaceAll("\n", " ");
    const isPadded = code.startsWith(" ") && code.endsWith(" ") && code.trim();
    this.#nodes.push(element("code", [isPadded ? code.slice(1, -1) : code]));
    this.#position = runs.at(-1) + backticks.length;
  }

  #emphasis(run) {
    const kind = run[0];
    const before = this.#text[this.#position - run.length - 1] ?? " ";
    const after = this.#text[this.#position] ?? " ";
    // An underscore inside a word, as in snake_case, is text.
    const canOpen = isFlanking(after, before) && (kind !== "_" || WORD_BOUNDARY.test(before));
    const canClose = isFlanking(before, after) && (kind !== "_" || WORD_BOUNDARY.test(after));
    const openers = this.#openers[kind];
    let remaining = run.length;
    while (canClose && remaining && openers.length) {
      const opener = openers.at(-1);
      // CommonMark's "rule of three" keeps the middle runs of *a**b**c* from closing the first.
      if ((canOpen || opener.canClose) && (opener.length + run.length) % 3 === 0 && run.length % 3 !== 0) break;
      const unused = this.#nodes[opener.index];
      const used = Math.min(2, remaining, unused.length);
      this.#nodes[opener.index] = unused.slice(used);
      if (unused.length === used) openers.pop();
      this.#close(opener, kind === "~" ? "s" : used === 2 ? "strong" : "em");
      remaining -= used;
    }
    if (canOpen && remaining) this.#open(kind, kind.repeat(remaining), { length: run.length, canClose });
    else this.#nodes.push(kind.repeat(remaining));
  }

  // An image becomes a link too, so that showing an answer never sends a request.
  #link() {
    const opener = this.#openers["["].pop();
    LINK_DESTINATION.lastIndex = this.#position;
    const destination = opener && LINK_DESTINATION.exec(this.#text);
    const attributes = destination && linkAttributes(destination[1]);
    if (!attributes) {
      this.#nodes.push("]");
      return;
    }
    this.#position = LINK_DESTINATION.lastIndex;
    this.#nodes[opener.index] = "";
    const link = this.#close(opener, "a", attributes);
    if (!link.children.length) link.children.push(attributes.href);
    // A link cannot hold another.
    this.#openers["["] = [];
  }

  #address(address) {
    const attributes = !this.#openers["["].length && linkAttributes(address);
    this.#nodes.push(attributes ? element("a", [address], attributes) : address);
  }
}

// Joins adjacent strings, and drops the empty ones.
function joinText(nodes) {
  const joined = [];
  for (const node of nodes) {
    if (typeof node === "string" && typeof joined.at(-1) === "string") joined[joined.length - 1] += node;
    else if (node) joined.push(node);
  }
  return joined;
}

function parseInline(text) {
  return new InlineParser(text).parse();
}
