// Helpers that build DOM elements, format numbers and read the page's embedded data.
//
// All the scripts in this folder are concatenated into one module, so they share one scope and need
// no imports. Text from a run only ever becomes a text node, and so can never be read as markup.

// The number of `colour-N` classes in page.css.
const COLOUR_COUNT = 6;

// Sets a node's attributes and appends its children. An attribute whose value is a function becomes
// an event listener. Children may be nested arrays. A child that is null, undefined or false is
// skipped, so `condition && child` adds an optional child.
function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") {
      node.addEventListener(name, value);
    } else {
      node.setAttribute(name, value);
    }
  }
  for (const child of children.flat(Infinity)) {
    if (child !== null && child !== undefined && child !== false) node.append(child);
  }
  return node;
}

function html(tag, attributes = {}, ...children) {
  return fill(document.createElement(tag), attributes, children);
}

function svg(tag, attributes = {}, ...children) {
  return fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

function byId(id) {
  return document.getElementById(id);
}

function colourClass(index) {
  return `colour-${index % COLOUR_COUNT}`;
}

// Text in the colour of the run, or the part of a bar, that has this index.
function colouredText(index, text) {
  return html("span", { class: `run ${colourClass(index)}` }, text);
}

// A section that stays closed until its title is clicked.
function collapsible(title, attributes, content) {
  return html("details", attributes, html("summary", { class: "faint" }, title), content);
}

// A table that scrolls sideways if it is too wide.
function scrollingTable(headerCells, rows) {
  const head = html("thead", {}, html("tr", {}, headerCells));
  const body = html("tbody", {}, rows);
  return html("div", { class: "scroll" }, html("table", {}, head, body));
}

// A number with about three significant digits.
function formatShort(value) {
  const size = Math.abs(value);
  const isTiny = value !== 0 && size < 1e-3;
  if (isTiny || size >= 1e6) return value.toExponential(1);
  if (size >= 1000) return String(Math.round(value));
  return String(Number(value.toPrecision(3)));
}

// A number with as many digits as a 32-bit float holds.
function formatExact(value) {
  return String(Number.isInteger(value) ? value : Number(value.toPrecision(6)));
}

// Reads the element with this id, which holds gzipped JSON in Base64.
async function unpack(id) {
  const binary = atob(byId(id).textContent);
  const bytes = new Uint8Array(binary.length);
  for (let index = 0; index < binary.length; index++) {
    bytes[index] = binary.charCodeAt(index);
  }
  const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"));
  return new Response(stream).json();
}
