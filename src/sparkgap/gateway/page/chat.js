// The chat box: a streamed conversation, with thinking and images.

import { $, authorization, element, server } from "./status.js";

let history = [];
let inFlight = null;

function dataUrl(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(reader.error);
    reader.readAsDataURL(file);
  });
}

async function* deltas(reply) {
  if (!reply.ok) {
    const body = await reply.json().catch(() => ({}));
    throw new Error(body.error?.message ?? body.detail ?? `The server answered ${reply.status}.`);
  }
  const reader = reply.body.pipeThrough(new TextDecoderStream()).getReader();
  let pending = "";
  for (let read; !(read = await reader.read()).done; ) {
    const lines = (pending + read.value).split("\n");
    pending = lines.pop();
    for (const line of lines.filter((each) => /^data: ?\{/.test(each))) {
      const chunk = JSON.parse(line.slice(5));
      if (chunk.error) throw new Error(chunk.error.message ?? chunk.error);
      yield chunk.choices?.[0]?.delta ?? {};
    }
  }
}

async function question(text, files) {
  const urls = await Promise.all(files.map(dataUrl));
  const pictures = urls.map((src) => Object.assign(new Image(), { src, alt: "Your image" }));
  $("messages").append(element("div", "message user", text, ...pictures));
  const images = urls.map((url) => ({ type: "image_url", image_url: { url } }));
  return { role: "user", content: images.length ? [...images, { type: "text", text }] : text };
}

async function answer(messages, said) {
  const thought = element("div", "");
  const thinking = Object.assign(element("details", "", element("summary", "", "Thinking"), thought), { open: true, hidden: true });
  $("messages").append(element("div", "message assistant", thinking, said));
  const on = $("thinking").checked;
  const reply = await fetch("v1/chat/completions", {
    method: "POST",
    signal: inFlight.signal,
    headers: { "Content-Type": "application/json", ...authorization() },
    body: JSON.stringify({ model: server.model, messages, stream: true, chat_template_kwargs: { thinking: on, enable_thinking: on } }),
  });
  for await (const delta of deltas(reply)) {
    const box = $("messages");
    const atEnd = box.scrollHeight - box.scrollTop - box.clientHeight < 60;
    thinking.hidden &&= !delta.reasoning;
    thought.append(delta.reasoning ?? "");
    said.append(delta.content ?? "");
    if (atEnd) box.scrollTop = box.scrollHeight;
  }
}

async function send() {
  const [text, files] = [$("prompt").value, [...$("images").files]];
  if (!text.trim() && !files.length) return;
  const [said, conversation] = [element("div", "said"), history];
  inFlight = new AbortController();
  $("send").textContent = "Stop";
  $("prompt").value = $("images").value = "";
  try {
    const asked = await question(text, files);
    $("messages").scrollTop = $("messages").scrollHeight;
    await answer([...conversation, asked], said).catch((error) => {
      if (error.name !== "AbortError") throw error;
    });
    conversation.push(asked, { role: "assistant", content: said.textContent });
  } catch (error) {
    // A failed turn stays out of the history, or it would fail every later one too.
    $("messages").append(element("div", "message error", error.message));
    $("prompt").value ||= text;
  } finally {
    inFlight = null;
    $("send").textContent = "Send";
  }
}

$("ask").addEventListener("submit", (submit) => {
  submit.preventDefault();
  if (inFlight) inFlight.abort();
  else send();
});

$("prompt").addEventListener("keydown", (press) => {
  if (press.key !== "Enter" || press.shiftKey || press.isComposing) return;
  press.preventDefault();
  if (!inFlight) send();
});

$("clear").addEventListener("click", () => {
  inFlight?.abort();
  history = [];
  $("messages").replaceChildren();
});
