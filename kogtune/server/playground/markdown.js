// Renders replies as Markdown. HTML is shown as text, and images are disabled so that a reply can't fetch anything.
import MarkdownIt from "./markdown-it.mjs";

const markdown = new MarkdownIt({ html: false, breaks: true }).disable("image");
const rules = markdown.renderer.rules;

rules.link_open = (tokens, index, options, _, renderer) => {
  tokens[index].attrSet("target", "_blank");
  tokens[index].attrSet("rel", "noopener noreferrer");
  return renderer.renderToken(tokens, index, options);
};

// The page's security policy forbids inline styles, so a column's alignment becomes a class.
rules.th_open = rules.td_open = (tokens, index, options, _, renderer) => {
  const style = tokens[index].attrGet("style");
  if (style) tokens[index].attrs = [["class", style.replace("text-align:", "")]];
  return renderer.renderToken(tokens, index, options);
};

export const toHtml = (text) => markdown.render(text).trimEnd();
