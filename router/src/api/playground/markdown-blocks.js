// Parses Markdown's blocks into a tree: headings, rules, fenced code, quotes, lists, tables and paragraphs.
// Indentation alone never makes a code block, because models indent prose and nest lists loosely.

const FENCE = /^\s*(`{3,}(?=[^`]*$)|~{3,})\s*(\S*)/;
const HEADING = /^\s*(#{1,6})(?:\s|$)/;
const RULE = /^\s*(?:-\s*-\s*-[-\s]*|\*\s*\*\s*\*[*\s]*|_\s*_\s*_[_\s]*)$/;
const QUOTE = /^\s*> ?/;
const LIST_ITEM = /^\s*(?:[-*+]|(\d{1,9})[.)])(?:\s+|$)/;
const MATH_OPENER = /^\s*(?:\$\$(?!.*\$\$)|\\\[(?!.*\\\]))/;
const MATH_CLOSER = /\$\$|\\\]/;
const TAB_WIDTH = 4;
// A browser's layout of a table costs its columns times its rows, however few cells the rows have.
const MAX_COLUMNS = 64;

// Each parser takes the lines, the index at which to start, and the nesting depth.
// It returns the block and the index after it, or null if no block of its kind starts there.
const BLOCK_PARSERS = [parseFence, parseHeading, parseRule, parseQuote, parseList, parseTable, parseParagraph];

function parseMarkdown(text) {
  return parseBlocks(text.split(/\r?\n/), 0);
}

function parseBlocks(lines, depth) {
  if (depth >= MAX_NESTING) return [element("p", [lines.join("\n")])];
  const blocks = [];
  let index = skipBlankLines(lines, 0);
  while (index < lines.length) {
    for (const parse of BLOCK_PARSERS) {
      const parsed = parse(lines, index, depth);
      if (!parsed) continue;
      blocks.push(parsed.block);
      index = skipBlankLines(lines, parsed.end);
      break;
    }
  }
  return blocks;
}

// Returns the index of the first line from `start` on that fails the test, or the number of lines.
function skipLines(lines, start, test) {
  let index = start;
  while (index < lines.length && test(lines[index], index)) index++;
  return index;
}

function skipBlankLines(lines, start) {
  return skipLines(lines, start, (line) => !line.trim());
}

function isProse(line) {
  return line.trim() !== "" && ![FENCE, HEADING, RULE, QUOTE, LIST_ITEM].some((pattern) => pattern.test(line));
}

function indentOf(line) {
  return /^[ \t]*/.exec(line)[0].replaceAll("\t", " ".repeat(TAB_WIDTH)).length;
}

function dedent(line, columns) {
  let start = 0;
  for (let removed = 0; removed < columns && (line[start] === " " || line[start] === "\t"); start++) {
    removed += line[start] === "\t" ? TAB_WIDTH : 1;
  }
  return line.slice(start);
}

// A fence that is not closed runs to the end, so code shows as code while it streams.
function parseFence(lines, start) {
  const [, fence, language] = FENCE.exec(lines[start]) ?? [];
  if (!fence) return null;
  const indent = indentOf(lines[start]);
  const closes = (line) =>
    /^\s*(?:`+|~+)\s*$/.test(line) && line.trim().startsWith(fence) && indentOf(line) < indent + TAB_WIDTH;
  const end = skipLines(lines, start + 1, (line) => !closes(line));
  const code = lines.slice(start + 1, end).map((line) => dedent(line, indent));
  return { block: element("pre", [element("code", [code.join("\n")])], { "data-language": language }), end: end + 1 };
}

function parseHeading(lines, start) {
  const [marker, hashes] = HEADING.exec(lines[start]) ?? [];
  if (!marker) return null;
  const title = lines[start].slice(marker.length).trim().replace(/ #+$/, "");
  return { block: element(`h${hashes.length}`, parseInline(title)), end: start + 1 };
}

function parseRule(lines, start) {
  return RULE.test(lines[start]) ? { block: element("hr"), end: start + 1 } : null;
}

function parseQuote(lines, start, depth) {
  if (!QUOTE.test(lines[start])) return null;
  const unquote = (line) => line.replace(QUOTE, "");
  const continuesText = (line, index) => isProse(line) && unquote(lines[index - 1]).trim();
  const end = skipLines(lines, start, (line, index) => QUOTE.test(line) || continuesText(line, index));
  return { block: element("blockquote", parseBlocks(lines.slice(start, end).map(unquote), depth + 1)), end };
}

function parseList(lines, start, depth) {
  const first = LIST_ITEM.exec(lines[start]);
  if (!first) return null;
  const isOrdered = Boolean(first[1]);
  const items = [];
  let end = start;
  while (end < lines.length && !RULE.test(lines[end])) {
    const [marker, number] = LIST_ITEM.exec(lines[end]) ?? [];
    if (!marker || Boolean(number) !== isOrdered) break;
    // CommonMark asks for the marker's whole width, but models also nest by two spaces under "1. ".
    const nestedIndent = indentOf(lines[end]) + 2;
    const belongs = (line, index) =>
      !line.trim() || indentOf(line) >= nestedIndent || (isProse(line) && lines[index - 1].trim());
    const itemEnd = skipLines(lines, end + 1, belongs);
    const width = indentOf(lines[end]) + marker.trimStart().length;
    const rest = lines.slice(end + 1, itemEnd).map((line) => dedent(line, width));
    items.push(element("li", parseBlocks([lines[end].slice(marker.length), ...rest], depth + 1)));
    end = itemEnd;
  }
  return { block: isOrdered ? element("ol", items, { start: first[1] }) : element("ul", items), end };
}

// Cells beyond the last column that is allowed stay in it as text.
function splitCells(line) {
  const cells = line.trim().replace(/^\||(?<!\\)\|$/g, "").split(/(?<!\\)\|/);
  if (cells.length > MAX_COLUMNS) cells.push(cells.splice(MAX_COLUMNS - 1).join("|"));
  return cells.map((cell) => cell.trim().replaceAll("\\|", "|"));
}

// Returns each column's alignment, or null unless a table's header and its row of dashes start here.
function tableAlignments(lines, start) {
  if (!lines[start].includes("|") || !lines[start + 1]?.includes("|")) return null;
  const dashes = splitCells(lines[start + 1]);
  if (!dashes.every((cell) => /^:?-+:?$/.test(cell))) return null;
  if (dashes.length !== splitCells(lines[start]).length) return null;
  return dashes.map((cell) => (!cell.endsWith(":") ? "left" : cell.startsWith(":") ? "center" : "right"));
}

function parseTable(lines, start) {
  const alignments = tableAlignments(lines, start);
  if (!alignments) return null;
  const row = (line, tag) => {
    const cell = (text, column) => element(tag, parseInline(text), { class: alignments[column] ?? "left" });
    return element("tr", splitCells(line).map(cell));
  };
  const end = skipLines(lines, start + 2, isProse);
  const body = lines.slice(start + 2, end).map((line) => row(line, "td"));
  return { block: element("table", [element("thead", [row(lines[start], "th")]), element("tbody", body)]), end };
}

// Within a displayed formula only a blank line ends the paragraph, so that a minus sign does not become a bullet.
function parseParagraph(lines, start) {
  let isInMath = false;
  const end = skipLines(lines, start + 1, (line, index) => {
    isInMath = isInMath ? !MATH_CLOSER.test(lines[index - 1]) : MATH_OPENER.test(lines[index - 1]);
    return isInMath ? line.trim() : isProse(line) && !tableAlignments(lines, index);
  });
  return { block: element("p", parseInline(lines.slice(start, end).join("\n").trim())), end };
}
