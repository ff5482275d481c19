// Make elements. All text goes in as text nodes, so nothing from a model or a user is ever markup.

const CONTROLS = /[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]/g;
const SVG_TAGS = new Set(["svg", "g", "path", "line", "circle", "text"]);
const COLOURS = ["#2f6fed", "#e8690b", "#0f9d75", "#9b4fe0", "#d6367f", "#b58900", "#0e9bb5", "#7a8699"];

/** Spell out the characters that are invisible, or that would turn the text around. */
function printable(text) {
  return text.replace(CONTROLS, (character) => {
    const code = character.charCodeAt(0);
    return code < 256 ? `\\x${code.toString(16).padStart(2, "0")}` : `\\u${code.toString(16)}`;
  });
}

/** Make an element, as in h("a.button", {href}, "text"). Children that are null or false are left out. */
function h(description, ...children) {
  const [tag, ...classes] = description.split(".");
  const element = SVG_TAGS.has(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  element.classList.add(...classes.filter(Boolean));
  const attributes = children[0]?.constructor === Object ? children.shift() : {};
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (name === "style") Object.assign(element.style, value);
    else if (value != null && value !== false) element.setAttribute(name, value);
  }
  for (const child of children.flat(Infinity)) {
    if (child instanceof Node) element.append(child);
    else if (child != null && child !== false) element.append(printable(String(child)));
  }
  return element;
}

function formatted(value) {
  if (value == null) return "–";
  const size = Math.abs(value);
  if (size >= 1000) return Math.round(value).toLocaleString("en");
  const text = size && size < 0.001 ? value.toExponential(1) : String(Number(value.toPrecision(3)));
  return text.replace(/^-/, "−");
}

const signed = (value) => (value > 0 ? "+" : "") + formatted(value);
const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
const dot = (colour) => h("span.dot", { style: { background: colour } });
const notice = (...children) => h("p.notice", children);
const button = (label, href) => (href ? h("a.button", { href }, label) : h("span.button.off", label));

/** Show one of afterword's own messages, with its `commands` set as code. */
const prose = (text) => text.split("`").map((part, index) => (index % 2 ? h("code", part) : part));

/** Show a text with each match of a search marked. */
function marked(text, search) {
  if (!text) return h("span.soft", "(empty)");
  if (!search) return text;
  const pattern = new RegExp(`(${search.replace(/[.*+?^${}()|[\]\\]/g, "\\$&")})`, "i");
  return text.split(pattern).map((part, index) => (index % 2 ? h("mark", part) : part));
}

/** Show names and their values, such as a row's columns. */
function facts(values) {
  const text = (value) => (typeof value === "string" ? value : JSON.stringify(value, null, 1));
  return h("dl", Object.entries(values).map(([name, value]) => [h("dt", name), h("dd", text(value))]));
}

const openDetails = new Set();

/** Make a section that is built when it is opened, and stays open when the page is drawn again. */
function details(title, build) {
  const element = h("details", { open: openDetails.has(title) }, h("summary", { "data-key": title }, title));
  const fill = () => {
    openDetails[element.open ? "add" : "delete"](title);
    if (element.open && element.children.length === 1) element.append(build());
  };
  element.addEventListener("toggle", fill);
  fill();
  return element;
}
