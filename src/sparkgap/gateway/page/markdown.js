// Renders a reply's Markdown. A model repeats what it has read, so its text is as untrusted as any web page's.
// markdown-it escapes HTML, and is told to make no link or image. DOMPurify then lets only plain formatting through.

import "./vendor/markdown-it.umd.min.js";
import "./vendor/purify.min.js";

const TAGS = "p br hr h1 h2 h3 h4 h5 h6 strong em s code pre blockquote ul ol li table thead tbody tr th td small";
const ALLOWED = { ALLOWED_TAGS: TAGS.split(" "), ALLOWED_ATTR: ["start", "align"], ALLOW_DATA_ATTR: false, ALLOW_ARIA_ATTR: false };

const parser = markdownit({ html: false, linkify: false, breaks: true });
const { escapeHtml } = parser.utils;
const address = (url) => ` <small>(${escapeHtml(parser.normalizeLinkText(url))})</small>`;

// A browser may connect to a link's host before any click, so an address is shown as text.
parser.renderer.rules.link_open = (tokens, at, options, env) => {
  env.target = tokens[at].markup === "autolink" ? "" : tokens[at].attrGet("href");
  return "";
};
parser.renderer.rules.link_close = (tokens, at, options, env) => env.target && address(env.target);
parser.renderer.rules.image = (tokens, at) => escapeHtml(tokens[at].content) + address(tokens[at].attrGet("src"));
// A column's alignment comes as a style, which the page's policy forbids.
parser.renderer.rules.th_open = parser.renderer.rules.td_open = (tokens, at) =>
  `<${tokens[at].tag} align="${tokens[at].attrGet("style")?.split(":")[1] ?? "left"}">`;

export function render(text) {
  return [...DOMPurify.sanitize(parser.render(text), { ...ALLOWED, RETURN_DOM_FRAGMENT: true }).children];
}
