// DOM helpers. All elements are built through these, so a string always becomes a text node and never HTML.

function setAttributes(element, attributes) {
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
}

function populateElement(element, attributes, children) {
  setAttributes(element, attributes);
  element.append(...children.flat(Infinity).filter((child) => child));
  return element;
}

const createHtml = (tag, attributes, ...children) => populateElement(document.createElement(tag), attributes, children);
const createSvg = (tag, attributes, ...children) =>
  populateElement(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
