// Replies are Markdown. HTML in them stays text, and they can't make the page fetch an image.
import MarkdownIt from "./markdown-it.mjs";

const markdown = new MarkdownIt({ html: false, breaks: true }).disable("image");
const rules = markdown.renderer.rules;

rules.link_open = (tokens, index, options, _, renderer) => {
  tokens[index].attrSet("target", "_blank");
  tokens[index].attrSet("rel", "noopener noreferrer");
  return renderer.renderToken(tokens, index, options);
};

// The page's security policy forbids the inline style that aligns a column.
rules.th_open = rules.td_open = (tokens, index, options, _, renderer) => {
  const style = tokens[index].attrGet("style");
  if (style) tokens[index].attrs = [["class", style.replace("text-align:", "")]];
  return renderer.renderToken(tokens, index, options);
};

export const toHtml = (text) => markdown.render(text).trimEnd();
