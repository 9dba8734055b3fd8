// Shorthand for finding and making elements. Strings among an element's children become text, never HTML.
export const element = (id) => document.getElementById(id);

export function create(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}
