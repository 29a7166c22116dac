// Shows /status.json once a second, and asks for the key. Everything from the server is set as text, never as markup.

export const $ = (id) => document.getElementById(id);
export const server = { model: "", several: false, key: sessionStorage.getItem("key") ?? "" };
export const authorization = () => (server.key ? { Authorization: `Bearer ${server.key}` } : {});
export const get = (path) => fetch(path, { headers: authorization(), signal: AbortSignal.timeout(5000) });
export const gib = (bytes) => `${(bytes / 2 ** 30).toFixed(1)}\u00a0GiB`;

export function element(tag, className, ...children) {
  const made = document.createElement(tag);
  made.className = className;
  made.append(...children);
  return made;
}

// Leaves the element alone when its data has not changed, so that the reader's selection and scroll position stay.
export function fill(id, data, render) {
  const text = JSON.stringify(data);
  if ($(id).shown !== text) $(id).replaceChildren(...render(data));
  $(id).shown = text;
}

let asksForKey = false; // on a server that needs none
let chosen = sessionStorage.getItem("deployment") ?? ""; // Until the reader chooses, the gateway does.

function choose(name) {
  chosen = name;
  sessionStorage.setItem("deployment", name);
  dispatchEvent(new Event("chosen"));
}

export const ofChosen = (path) => (chosen ? `${path}?${new URLSearchParams({ name: chosen })}` : path);

function showState(state, label = state) {
  $("state").textContent = label;
  $("state").dataset.state = state;
  document.title = `sparkgap: ${state}`;
}

function node({ rank, host, reachable, memory }) {
  const name = element("strong", "", `Rank ${rank} · ${host}`);
  if (reachable === false) return element("div", "node", name, element("div", "error", "no answer"));
  if (!memory) return element("div", "node", name, element("div", "faint", "no reading yet"));
  const share = (available) => `${100 * (1 - available / memory.total_bytes)}%`;
  const [used, floor] = [element("div", "used"), element("div", "floor")];
  used.style.width = share(memory.available_bytes);
  floor.style.left = share(memory.floor_bytes);
  const detail = `${gib(memory.available_bytes)} available · lowest ${gib(memory.low_water_bytes)} · floor ${gib(memory.floor_bytes)}`;
  const tight = memory.available_bytes < 1.5 * memory.floor_bytes;
  return element("div", tight ? "node tight" : "node", name, element("div", "bar", used, floor), element("small", "", detail));
}

function event({ time, message }) {
  const format = { month: "short", day: "numeric", hour: "2-digit", minute: "2-digit", second: "2-digit", hourCycle: "h23" };
  return element("li", "", element("time", "", new Date(time * 1000).toLocaleString([], format)), element("span", "", message));
}

function showFigures({ rates, requests }) {
  const speed = (rate, digits) => (rate == null ? "–" : rate ? `${rate.toFixed(digits)} tok/s` : requests.running ? "0 tok/s" : "idle");
  $("decode").textContent = speed(rates.decode_tok_s, 1);
  $("prefill").textContent = speed(rates.prefill_tok_s, 0);
  $("drafts").textContent = rates.draft_acceptance == null ? "–" : `${(100 * rates.draft_acceptance).toFixed(0)}%`;
  $("queue").textContent = requests ? `${requests.running} / ${requests.waiting}` : "–";
}

function showDeployments({ name, deployments = [] }) {
  server.several = deployments.length > 1;
  $("deployment").hidden = !server.several;
  const option = ({ name, model, state }) => Object.assign(new Option(state === "ready" ? name : `${name} (${state})`, name), { model });
  fill("deployment", deployments, (all) => all.map(option));
  // Setting it again would move the mark in a list that is open.
  if ($("deployment").value !== name) $("deployment").value = name;
}

function show(status) {
  const { state, doing, failure } = status;
  server.model = status.model ?? "";
  showDeployments(status);
  if (state === "ready" && !status.healthy) showState("degraded");
  else showState(state, doing ? `${state}: ${doing[0].toLowerCase()}${doing.slice(1)}` : state);
  $("model").textContent = [status.model, status.restarts && `restarts: ${status.restarts}`].filter(Boolean).join(" · ");
  $("trouble").hidden = !failure;
  fill("trouble", failure, () => (failure ? [[failure.cause, failure.detail, failure.fix && `Fix: ${failure.fix}`].filter(Boolean).join("\n")] : []));
  showFigures(status);
  fill("nodes", status.ranks, (ranks) => (ranks.length ? ranks.map(node) : [element("span", "faint", "No rank is running.")]));
  fill("events", status.events, (events) => events.map(event).reverse());
}

// What was last seen would now be a guess, so it goes.
function showOffline() {
  showState("offline");
  showFigures({ rates: {} });
  $("trouble").hidden = true;
  fill("nodes", null, () => [element("span", "faint", "Not known while the server does not answer.")]);
}

// Returns null if the server wants a key.
async function readStatus() {
  const name = chosen;
  const reply = await get(ofChosen("status.json"));
  const status = reply.ok ? await reply.json() : null;
  if (name && name === chosen && reply.status === 404) choose(""); // It has been stopped.
  if (name !== chosen) return readStatus();
  if (!reply.ok && reply.status !== 401) throw new Error(reply.statusText);
  return status;
}

async function refresh() {
  let offline = false;
  try {
    const status = await readStatus();
    const locked = !status;
    if (locked) showState("locked");
    else show(status);
    document.querySelector("main").hidden = locked;
    $("unlock").hidden = !locked && !asksForKey;
    $("wrong-key").hidden = !server.key;
    $("switch-key").hidden = locked && !server.key;
    $("switch-key").textContent = server.key ? "Forget key" : "Use a key";
  } catch {
    offline = true;
    showOffline();
  }
  $("offline").hidden = !offline;
}

// A server that needs no key answers any made-up one, so only /usage.json can tell that it was wrong.
export function noteCaller(caller) {
  if (server.key) asksForKey = caller === "anonymous";
}

$("unlock").addEventListener("submit", (submit) => {
  submit.preventDefault();
  server.key = $("key").value.replace(/[^ -~]/g, "").trim(); // a header holds only ASCII
  sessionStorage.setItem("key", server.key);
  $("key").value = "";
  asksForKey = false;
  dispatchEvent(new Event("keychange"));
  refresh();
});

$("deployment").addEventListener("change", ({ target }) => {
  choose(target.value);
  server.model = target.selectedOptions[0].model ?? ""; // for a message that is sent before the status comes
  refresh();
});

$("switch-key").addEventListener("click", async () => {
  if (server.key) {
    dispatchEvent(new Event("forget"));
    sessionStorage.removeItem("key");
    return location.reload();
  }
  asksForKey = !asksForKey;
  await refresh();
  $("key").focus();
});

(async function keepFresh() {
  await refresh();
  setTimeout(keepFresh, 1000);
})();
