// The page's scripts are joined into one module. Text from the run only ever becomes text nodes.

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") node.addEventListener(name, value);
    else node.setAttribute(name, value);
  }
  for (const child of children.flat(Infinity)) {
    if (child !== null && child !== undefined && child !== false) node.append(child);
  }
  return node;
}

const html = (tag, attributes = {}, ...children) =>
  fill(document.createElement(tag), attributes, children);

const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

const byId = (id) => document.getElementById(id);

const colourOf = (place) => `colour-${place % 6}`;

const numberCell = (value) => html("td", { class: "number" }, value ?? "–");

function figure(value) {
  const isTiny = value !== 0 && Math.abs(value) < 1e-3;
  if (isTiny || Math.abs(value) >= 1e6) return value.toExponential(1);
  return String(Math.abs(value) >= 1000 ? Math.round(value) : Number(value.toPrecision(3)));
}

// A step's value, with as many digits as a 32-bit float holds.
const reading = (value) => String(Number.isInteger(value) ? value : Number(value.toPrecision(6)));

async function unpack(id) {
  const text = atob(byId(id).textContent);
  const bytes = new Uint8Array(text.length);
  for (let at = 0; at < text.length; at++) bytes[at] = text.charCodeAt(at);
  const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"));
  return new Response(stream).json();
}

