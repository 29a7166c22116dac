// The chat box: a streamed conversation with thinking and pictures, which lasts as long as the browser's tab.

import { $, authorization, element, server } from "./status.js";

// A server that was started before an upgrade does not serve this module.
const { render } = await import("./markdown.js").catch(() => ({ render: (text) => [element("p", "plain", text)] }));

const LONGEST_SIDE = 2048; // pixels
const LARGEST_PNG = 2 ** 20; // characters of its URL
const REDRAW_MS = 80;
const NO_ANSWER = "The server does not answer.";

// A turn has the user's `text` and `pictures`, the model's `thought` and `said`, and why that is `unfinished`, if it is.
let turns = JSON.parse(sessionStorage.getItem("chat") ?? "[]");
let attached = [];
let inFlight = null;
let leaving = false;
let following = true; // until the reader scrolls up

function save() {
  if (leaving) return;
  try {
    sessionStorage.setItem("chat", JSON.stringify(turns));
  } catch {
    // The browser keeps only a few megabytes.
    sessionStorage.setItem("chat", JSON.stringify(turns.map((turn) => ({ ...turn, pictures: turn.pictures.map(() => null) }))));
  }
}

function follow() {
  if (following) $("messages").scrollTop = $("messages").scrollHeight;
}

function showError(message) {
  $("chat-error").textContent = message;
  $("chat-error").hidden = !message;
  if (message) $("chat-error").scrollIntoView({ block: "nearest" });
}

function button(className, label, onclick) {
  return Object.assign(element("button", className, label), { type: "button", onclick });
}

function copyButton(text) {
  return button("quiet copy", "Copy", ({ target }) => {
    // Not `navigator.clipboard`, which a page lacks over plain HTTP, as on most home networks.
    const field = Object.assign(element("textarea", "offscreen"), { value: text(), readOnly: true });
    target.after(field);
    field.select();
    document.execCommand("copy");
    field.remove();
    target.focus();
    target.textContent = "Copied";
    setTimeout(() => (target.textContent = "Copy"), 1500);
  });
}

function picture(src) {
  return src ? Object.assign(new Image(), { src, alt: "Your picture", onload: follow }) : element("small", "", "A picture was too large to keep.");
}

// Draws the file anew, which proves that it is a picture, turns it upright, and gives a format that engines read.
async function pictureUrl(file) {
  const bitmap = await createImageBitmap(file);
  const scale = Math.min(1, LONGEST_SIDE / Math.max(bitmap.width, bitmap.height));
  const [width, height] = [bitmap.width, bitmap.height].map((side) => Math.ceil(side * scale));
  const canvas = Object.assign(document.createElement("canvas"), { width, height });
  const pen = Object.assign(canvas.getContext("2d"), { fillStyle: "white", imageSmoothingQuality: "high" });
  pen.fillRect(0, 0, width, height);
  pen.drawImage(bitmap, 0, 0, width, height);
  const png = canvas.toDataURL("image/png");
  return png.length <= LARGEST_PNG ? png : canvas.toDataURL("image/jpeg", 0.9);
}

function setAttached(urls) {
  attached = urls;
  const remove = (at) => Object.assign(button("remove", "×", () => setAttached(urls.toSpliced(at, 1))), { ariaLabel: "Remove the picture" });
  $("attached").replaceChildren(...urls.map((url, at) => element("span", "", picture(url), remove(at))));
}

async function attach(files) {
  const urls = await Promise.all(files.map((file) => pictureUrl(file).catch(() => null)));
  setAttached([...attached, ...urls.filter(Boolean)]);
  const refused = files.filter((_, at) => !urls[at]).map(({ name }) => `${name} is not a picture that this browser can read.`);
  showError(refused.join(" "));
}

// Replaces only the blocks that changed, so that the reader can select and copy while the reply grows.
function showMarkdown(holder, text) {
  const blocks = render(text);
  blocks.forEach((block, at) => {
    const source = block.outerHTML;
    if (holder.children[at]?.source === source) return;
    const shown = Object.assign(element("div", "block", block), { source });
    for (const pre of shown.querySelectorAll("pre")) {
      const frame = element("div", "code");
      pre.replaceWith(frame);
      frame.append(pre, copyButton(() => pre.textContent.replace(/\n$/, "")));
    }
    if (holder.children[at]) holder.children[at].replaceWith(shown);
    else holder.append(shown);
  });
  while (holder.children.length > blocks.length) holder.lastChild.remove();
}

// Adds a turn to the page. Returns its element, and a function that draws it again.
function showTurn(turn) {
  const [thought, said, mark] = [element("div", "plain"), element("div", "said"), element("span", "unfinished")];
  const thinking = element("details", "", element("summary", "", "Thinking"), thought);
  const reply = element("div", "assistant", thinking, said, element("footer", "", copyButton(() => turn.said), mark));
  const shown = element("article", "", element("div", "user plain", turn.text, ...turn.pictures.map(picture)), reply);
  $("messages").append(shown);

  function draw(busy = false) {
    reply.ariaBusy = busy;
    if (!said.hasChildNodes()) thinking.open = busy && !turn.said;
    thinking.hidden = !turn.thought;
    thought.append(turn.thought.slice(thought.textContent.length));
    showMarkdown(said, turn.said);
    mark.textContent = turn.unfinished && `Unfinished. ${turn.unfinished}`;
    follow();
  }

  following = true;
  draw();
  return { shown, draw };
}

function userMessage({ text, pictures }) {
  const images = pictures.filter(Boolean).map((url) => ({ type: "image_url", image_url: { url } }));
  return { role: "user", content: images.length ? [...images, { type: "text", text }] : text };
}

// Yields each chunk's first choice, for the last of `turns`.
async function* choices(signal) {
  // With no name, the request would go to another deployment's model.
  if (server.several && !server.model) throw new Error("This model has not started yet.");
  const earlier = turns.slice(0, -1).filter((turn) => turn.said);
  const messages = [...earlier.flatMap((turn) => [userMessage(turn), { role: "assistant", content: turn.said }]), userMessage(turns.at(-1))];
  const on = $("thinking").checked;
  const reply = await fetch("v1/chat/completions", {
    method: "POST",
    signal,
    headers: { "Content-Type": "application/json", ...authorization() },
    body: JSON.stringify({ model: server.model, messages, stream: true, chat_template_kwargs: { thinking: on, enable_thinking: on } }),
  });
  if (!reply.ok) {
    const body = await reply.json().catch(() => ({}));
    throw new Error(body.error?.message ?? body.message ?? body.detail ?? `The server answered ${reply.status}.`);
  }
  const reader = reply.body.pipeThrough(new TextDecoderStream()).getReader();
  let pending = "";
  for (let read; !(read = await reader.read()).done; ) {
    const lines = (pending + read.value).split("\n");
    pending = lines.pop();
    for (const line of lines.filter((each) => /^data: ?\{/.test(each))) {
      const chunk = JSON.parse(line.slice(5));
      if (chunk.error) throw new Error(chunk.error.message ?? chunk.error);
      yield chunk.choices?.[0] ?? {};
    }
  }
}

// Streams the reply into `turn`. Returns why it is unfinished, or "" if it is whole.
async function answer(turn, signal) {
  let finish = null;
  try {
    for await (const { delta, finish_reason } of choices(signal)) {
      turn.thought += delta?.reasoning ?? "";
      turn.said += delta?.content ?? "";
      finish ??= finish_reason;
    }
  } catch (error) {
    return signal.aborted ? "You stopped it." : error instanceof TypeError ? NO_ANSWER : error.message;
  }
  return finish === "length" ? "It reached the length limit." : finish ? "" : "The reply broke off.";
}

function setInFlight(controller) {
  inFlight = controller;
  // Stop is a button of its own, so that the second click of a double click does nothing.
  $("send").disabled = Boolean(controller);
  $("stop").hidden = !controller;
}

async function send() {
  if (inFlight || (!$("prompt").value.trim() && !attached.length)) return;
  const turn = { text: $("prompt").value, pictures: attached, thought: "", said: "", unfinished: "The page was reloaded." };
  const controller = new AbortController();
  turns.push(turn);
  $("prompt").value = "";
  setAttached([]);
  showError("");
  setInFlight(controller);
  const { shown, draw } = showTurn(turn);
  draw(true);
  const redrawing = setInterval(draw, REDRAW_MS, true);
  turn.unfinished = await answer(turn, controller.signal);
  clearInterval(redrawing);
  setInFlight(null);
  draw();
  if (turn.unfinished && !turn.said && !turn.thought && turns.includes(turn)) {
    // A failed turn goes back to the user, or it would fail every later one too.
    turns.pop();
    shown.remove();
    $("prompt").value = [turn.text, $("prompt").value].filter(Boolean).join("\n");
    setAttached([...turn.pictures, ...attached]);
    if (!controller.signal.aborted) showError(turn.unfinished);
  }
  save();
  dispatchEvent(new Event("replied"));
}

function clear() {
  inFlight?.abort();
  turns = [];
  save();
  showError("");
  $("messages").replaceChildren();
}

$("ask").addEventListener("submit", (submit) => {
  submit.preventDefault();
  send();
});
$("prompt").addEventListener("keydown", (press) => {
  if (press.key !== "Enter" || press.shiftKey || press.isComposing) return;
  press.preventDefault();
  send();
});
$("prompt").addEventListener("paste", ({ clipboardData }) => clipboardData.files.length && attach([...clipboardData.files]));
$("attach").addEventListener("click", () => $("images").click());
$("images").addEventListener("change", () => {
  attach([...$("images").files]);
  $("images").value = "";
});
$("stop").addEventListener("click", () => inFlight?.abort());
$("clear").addEventListener("click", clear);
addEventListener("forget", clear);
addEventListener("pagehide", save);
// Leaving breaks the stream, which must not be stored as the server's failure.
addEventListener("beforeunload", () => {
  save();
  leaving = true;
});
addEventListener("pageshow", () => (leaving = false));

turns.forEach(showTurn);
// The box has no size until the server has answered, and it shrinks under a picture or an error.
new ResizeObserver(follow).observe($("messages"));
$("messages").addEventListener("scroll", ({ target: box }) => {
  if (box.scrollHeight - box.scrollTop - box.clientHeight < 10) following = true;
  else if (box.scrollTop < box.lastTop) following = false;
  box.lastTop = box.scrollTop;
});
