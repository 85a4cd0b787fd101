// DOM helpers. Elements are built from nodes and strings, never from markup, so user input stays text.

export const getElement = (id) => document.getElementById(id);

/** `on` holds event listeners and `style` CSS properties. False attributes and children are omitted. */
function populateElement(element, { on = {}, style = {}, ...attributes }, children) {
  for (const [type, listener] of Object.entries(on)) element.addEventListener(type, listener);
  for (const [name, value] of Object.entries(style)) element.style.setProperty(name, value);
  for (const [name, value] of Object.entries(attributes)) {
    if (value !== false) element.setAttribute(name, value === true ? "" : value);
  }
  element.append(...children.flat().filter(Boolean));
  return element;
}

export const createHtml = (tag, attributes, ...children) =>
  populateElement(document.createElement(tag), attributes, children);

export const createSvg = (tag, attributes, ...children) =>
  populateElement(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

export function selectInput(input) {
  input.focus();
  input.select();
}

/** A click or key press with a modifier belongs to the browser: it opens a tab or navigates the history. */
export const hasModifier = (event) => event.ctrlKey || event.metaKey || event.shiftKey || event.altKey;

export const clampValue = (value, minimum, maximum) => Math.max(Math.min(value, maximum), minimum);
