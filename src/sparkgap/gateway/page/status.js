// Shows /status.json once a second. Everything from the server is set as text, never as markup.

export const $ = (id) => document.getElementById(id);
export const server = { model: "", key: sessionStorage.getItem("key") ?? "" };
export const authorization = () => (server.key ? { Authorization: `Bearer ${server.key}` } : {});

export function element(tag, className, ...children) {
  const made = document.createElement(tag);
  made.className = className;
  made.append(...children);
  return made;
}

const gib = (bytes) => `${(bytes / 2 ** 30).toFixed(1)}\u00a0GiB`;
const figure = (value, format) => (value == null ? "–" : format(value));

function showState(state, label = state) {
  $("state").textContent = label;
  $("state").dataset.state = state;
  document.title = `sparkgap: ${state}`;
}

function node({ rank, host, reachable, memory }) {
  const name = element("strong", "", `Rank ${rank} · ${host}`);
  if (!memory || !reachable) return element("div", "node", name, element("div", "error", "no answer"));
  const share = (available) => `${100 * (1 - available / memory.total_bytes)}%`;
  const [used, floor] = [element("div", "used"), element("div", "floor")];
  used.style.width = share(memory.available_bytes);
  floor.style.left = share(memory.floor_bytes);
  const detail = `${gib(memory.available_bytes)} available · lowest ${gib(memory.low_water_bytes)} · floor ${gib(memory.floor_bytes)}`;
  const tight = memory.available_bytes < 1.5 * memory.floor_bytes;
  return element("div", tight ? "node tight" : "node", name, element("div", "bar", used, floor), element("small", "", detail));
}

function event({ time, message }) {
  return element("li", "", element("time", "", new Date(time * 1000).toLocaleTimeString()), element("span", "", message));
}

// Left alone when nothing changed, so that the reader's selection and scroll position stay.
function fill(id, data, render) {
  const text = JSON.stringify(data);
  if ($(id).dataset.shown !== text) $(id).replaceChildren(...render(data));
  $(id).dataset.shown = text;
}

function show(status) {
  const { state, doing, failure, rates, requests } = status;
  server.model = status.model ?? "";
  if (state === "ready" && !status.healthy) showState("degraded");
  else showState(state, doing ? `${state}: ${doing.toLowerCase()}` : state);
  $("model").textContent = [status.model, status.restarts && `restarts: ${status.restarts}`].filter(Boolean).join(" · ");
  $("trouble").hidden = !failure;
  fill("trouble", failure, () => (failure ? [[failure.cause, failure.detail, failure.fix && `Fix: ${failure.fix}`].filter(Boolean).join("\n")] : []));
  $("decode").textContent = figure(rates.decode_tok_s, (rate) => `${rate.toFixed(1)} tok/s`);
  $("prefill").textContent = figure(rates.prefill_tok_s, (rate) => `${rate.toFixed(0)} tok/s`);
  $("drafts").textContent = figure(rates.draft_acceptance, (share) => `${(100 * share).toFixed(0)}%`);
  $("queue").textContent = `${requests.running} / ${requests.waiting}`;
  fill("nodes", status.ranks, (ranks) => (ranks.length ? ranks.map(node) : ["No rank is running."]));
  fill("events", status.events, (events) => events.map(event).reverse());
}

async function refresh() {
  const main = document.querySelector("main");
  try {
    const reply = await fetch("status.json", { headers: authorization(), signal: AbortSignal.timeout(5000) });
    const locked = reply.status === 401;
    $("unlock").hidden = !locked;
    $("wrong-key").hidden = !server.key;
    main.hidden = locked;
    if (locked) showState("locked");
    else show(await reply.json());
    main.classList.remove("stale");
  } catch {
    showState("offline");
    main.classList.add("stale");
  }
}

$("unlock").addEventListener("submit", (submit) => {
  submit.preventDefault();
  server.key = $("key").value.replace(/[^ -~]/g, "").trim(); // a header holds only ASCII
  sessionStorage.setItem("key", server.key);
  refresh();
});

(async function keepFresh() {
  await refresh();
  setTimeout(keepFresh, 1000);
})();
