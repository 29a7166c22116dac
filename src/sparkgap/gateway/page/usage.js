// Shows /usage.json: each key's use, and the last day as plots.

import { $, element, fill, get, noteCaller, ofChosen } from "./status.js";

const REFRESH_MS = 5000;
const short = new Intl.NumberFormat([], { notation: "compact", maximumSignificantDigits: 3 }).format;
const clock = (time) => new Date(time * 1000).toLocaleTimeString([], { hour: "2-digit", minute: "2-digit", hourCycle: "h23" });

function shape(tag, attributes, ...children) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...children);
  return made;
}

// The top of an axis that begins at zero, such that it and its half are round numbers.
function axisTop(highest) {
  const magnitude = 10 ** Math.floor(Math.log10(highest || 1));
  return magnitude * [1, 2, 3, 4, 6, 8, 10].find((size) => size * magnitude >= highest);
}

// Each of `series` is a name and its points of [time, value]. A line breaks where a period has no value.
function plot(day, { title, unit, series, empty, top }) {
  const points = series.flatMap(([, each]) => each);
  top ??= axisTop(Math.max(0, ...points.map(([, value]) => value)));
  const x = (time) => (100 * (time - day.from)) / (day.to - day.from);
  const lines = series.map(([, each], number) => {
    const steps = each.map(([time, value], at) => `${time - each[at - 1]?.[0] === day.period_s ? "L" : "M"}${x(time)} ${100 - (100 * value) / top}h0`);
    const dots = steps.filter((step, at) => at === steps.length - 1 || (step[0] === "M" && steps[at + 1][0] === "M"));
    const dotted = shape("path", { class: "dots", d: dots.join("").replaceAll("L", "M") });
    return shape("g", { class: `series-${number % 4}` }, shape("path", { d: steps.join("") }), dotted);
  });
  const cursor = shape("path", { class: "cursor" });
  const grid = shape("path", { class: "grid", d: "M0 0H100M0 50H100M0 100H100" });
  const drawing = shape("svg", { viewBox: "0 0 100 100", preserveAspectRatio: "none", role: "img", "aria-label": title }, grid, cursor, ...lines);
  const reading = element("div", "reading");

  function read(near, marked) {
    const [time] = points.reduce((best, point) => (Math.abs(point[0] - near) < Math.abs(best[0] - near) ? point : best));
    const values = series.map(([name, each], number) => {
      const value = each.find(([at]) => at === time)?.[1];
      return value == null ? "" : element("span", name ? `series-${number % 4}` : "", `${name} ${short(value)}${unit}`.trim());
    });
    reading.replaceChildren(...values, element("time", "", clock(time)));
    cursor.setAttribute("d", marked ? `M${x(time)} 0V100` : "");
  }

  if (points.length) {
    read(day.to);
    drawing.onpointerleave = () => read(day.to);
    drawing.onpointermove = drawing.onpointerdown = ({ clientX }) => {
      const { left, width } = drawing.getBoundingClientRect();
      read(day.from + ((clientX - left) / width) * (day.to - day.from), true);
    };
  } else reading.append(element("small", "", empty));
  const labels = (className, texts) => element("div", className, ...texts.map((text) => element("span", "", text)));
  const axes = [labels("y", points.length ? [top, top / 2, 0].map(short) : []), drawing, labels("x", [clock(day.from), clock((day.from + day.to) / 2), "now"])];
  return element("figure", "", element("figcaption", "", title), reading, element("div", "axes", ...axes));
}

function plots(day) {
  const scaled = (points, factor) => points.map(([time, value]) => [time, value * factor]);
  const figure = (name, factor = 1) => [["", scaled(day.figures[name] ?? [], factor)]];
  const ranks = Object.entries(day.available_bytes).map(([rank, points]) => [`Rank ${rank}:`, scaled(points, 2 ** -30)]);
  return [
    { title: "Decode, for each reply", unit: " tok/s", series: figure("decode_tok_s"), empty: "No streamed reply yet" },
    { title: "Prefill, of uncached tokens", unit: " tok/s", series: figure("prefill_tok_s"), empty: "No streamed reply yet" },
    { title: "Cache hits", unit: "% of prompt tokens", series: figure("cached_share", 100), empty: "None reported yet", top: 100 },
    { title: "Lowest available memory", unit: " GiB", series: ranks, empty: "No reading yet" },
  ].map((each) => plot(day, each));
}

function use({ name, requests, prompt_tokens, completion_tokens }) {
  const counts = [requests, prompt_tokens, completion_tokens];
  const cells = counts.map((count) => Object.assign(element("td", "", short(count)), { title: count.toLocaleString() }));
  return element("tr", "", element("td", "", name), ...cells);
}

async function refresh() {
  const path = ofChosen("usage.json");
  const reply = await get(path).catch(() => null);
  const usage = await reply?.json().catch(() => null);
  if (!usage || reply.status === 404) return; // The status says why, or chooses another model.
  if (path !== ofChosen("usage.json")) return; // The answer about the new choice may have come first.
  $("use").hidden = false;
  $("day").hidden = !reply.ok;
  $("use-error").hidden = reply.ok || reply.status === 401;
  $("use-error").textContent = usage.error?.message;
  fill("keys", usage.keys ?? [], (keys) => keys.map(use));
  if (!reply.ok) return;
  noteCaller(usage.caller);
  const whose = usage.caller === "owner" ? "" : `, for ${usage.caller === "anonymous" ? "requests with no key" : usage.caller}`;
  $("day-title").textContent = `The last 24 hours${whose}`;
  // The axis ends at a period's start, so that the plots are drawn again only when they change.
  const to = usage.day.to - (usage.day.to % usage.day.period_s);
  fill("plots", { ...usage.day, from: to - (usage.day.to - usage.day.from), to }, plots);
}

for (const event of ["keychange", "chosen", "replied"]) addEventListener(event, refresh);
(async function keepFresh() {
  if (!document.hidden) await refresh();
  setTimeout(keepFresh, REFRESH_MS);
})();
