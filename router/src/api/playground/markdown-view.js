// Shows a growing Markdown text in an element.
// The parser alone chooses tags and attribute names, and the text only ever becomes text nodes and attribute values.
class MarkdownView {
  text = "";
  #root;
  #tree = [];

  constructor(root) {
    this.#root = root;
  }

  append(text) {
    if (!text) return;
    this.text += text;
    const tree = parseMarkdown(this.text);
    patchChildren(this.#root, this.#tree, tree);
    this.#tree = tree;
  }
}

// Changes the parent's children from one tree to another.
// Nodes that stay are kept, so that the reader's selection and a code block's scroll position survive streaming.
function patchChildren(parent, before, after) {
  let child = parent.firstChild;
  for (const [index, node] of after.entries()) {
    if (!child) {
      parent.append(createNode(node));
      continue;
    }
    const next = child.nextSibling;
    patchNode(child, before[index], node);
    child = next;
  }
  for (let count = before.length; count > after.length; count--) parent.lastChild.remove();
}

function patchNode(target, before, after) {
  if (before === after) return;
  if (typeof before === "string" && typeof after === "string" && after.startsWith(before)) {
    target.appendData(after.slice(before.length));
  } else if (after.tag && after.tag === before.tag && hasSameAttributes(before, after)) {
    patchChildren(target, before.children, after.children);
  } else {
    target.replaceWith(createNode(after));
  }
}

// Elements with the same tag always have the same attribute names.
function hasSameAttributes(before, after) {
  return Object.entries(after.attributes).every(([name, value]) => before.attributes[name] === value);
}

function createNode(node) {
  if (typeof node === "string") return document.createTextNode(node);
  const created = document.createElement(node.tag);
  for (const [name, value] of Object.entries(node.attributes)) created.setAttribute(name, value);
  patchChildren(created, [], node.children);
  return created;
}
