// The live panel. Each plot gets a point whenever the server has done that kind of work, for any client.

import { describe, request } from "./api.js";
import { byId, element, setText } from "./dom.js";

const POINTS = 60;
const POLL_MS = 1000;
const PATIENCE_MS = 4000;
const percent = (share) => `${Math.round(100 * share)}%`;
const speed = (rate) => `${rate.toFixed(rate < 100 ? 1 : 0)} tok/s`;
const size = (bytes) => (bytes < 2 ** 30 ? `${Math.round(bytes / 2 ** 20)} MiB` : `${(bytes / 2 ** 30).toFixed(1)} GiB`);

function svg(tag, attributes) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  return made;
}

/** `ratio` takes what the totals have grown by. Returns a function that takes the same. */
function plot(title, format, ratio) {
  const [line, latest, values] = [svg("polyline", {}), element("b", {}, "–"), []];
  const chart = svg("svg", { viewBox: "-2 -10 104 120", preserveAspectRatio: "none", "aria-hidden": "true" });
  chart.append(line);
  byId("plots").append(element("figure", {}, element("figcaption", {}, title, latest), chart));
  return (grown) => {
    const value = ratio(grown);
    if (!Number.isFinite(value) || value < 0) return;
    if (values.push(value) > POINTS) values.shift();
    const top = Math.max(1, ...values);
    const drawn = values.length > 1 ? values : [value, value];
    line.setAttribute("points", drawn.map((one, at) => `${(100 * at) / (drawn.length - 1)},${100 - (100 * one) / top}`).join(" "));
    latest.textContent = format(value);
  };
}

function showFacts({ summary, device, memory, queue, model, models = [] }) {
  const held = (one) => (one.memory_bytes ? `${one.state}, ${size(one.memory_bytes)}` : one.state);
  const facts = [
    ["Who can reach it", summary.reach],
    ["Where requests run", summary.runs],
    ["What is kept", ...summary.keeps],
    ["Device", device ? [device.name, device.kernels, `${device.threads} threads`].filter(Boolean).join(", ") : "none in use"],
    ["Memory", `${size(memory.resident_bytes)} of at most ${size(memory.limit_bytes)}${model ? `, for a context of ${model.context}` : ""}`],
    ["Replies", `${queue.running} running, ${queue.waiting} waiting`],
    // Last, since its lines grow in number.
    ...(models.length > 1 ? [["Models", ...models.map((one) => `${one.name}: ${held(one)}`)]] : []),
  ];
  const list = byId("facts");
  facts.flatMap(([title, ...lines]) => [["dt", title], ...lines.map((line) => ["dd", line])]).forEach(([tag, text], at) => {
    const node = list.children[at] ?? list.appendChild(element(tag));
    if (node.localName === tag) setText(node, text);
    else node.replaceWith(element(tag, {}, text));
  });
  while (list.children.length > facts.flat().length) list.lastChild.remove();
}

export async function watchServer(listener) {
  const plots = [
    plot("Reply speed", speed, (grown) => grown("decoded_tokens") / grown("decode_seconds")),
    plot("Prompt speed", speed, (grown) => (grown("prompt_tokens") - grown("cached_tokens")) / grown("prefill_seconds")),
    plot("Cache reuse", percent, (grown) => grown("cached_tokens") / grown("prompt_tokens")),
    plot("Draft acceptance", percent, (grown) => grown("accepted_tokens") / grown("drafted_tokens")),
  ];
  const [panel, notice, loading] = ["panel", "server-notice", "loading"].map(byId);
  let last = {};
  for (;;) {
    try {
      if (!document.hidden) {
        const status = await (await request("status", { patience: PATIENCE_MS })).json();
        // Totals start again with the server.
        if (status.totals.replies < last.replies) last = {};
        plots.forEach((add) => add((name) => status.totals[name] - (last[name] ?? 0)));
        last = status.totals;
        showFacts(status);
        listener(status);
        setText(loading, status.loading ?? "");
        setText(notice, status.trouble ? `The server is in trouble: ${status.trouble}` : "");
        panel.classList.remove("stale");
      }
    } catch (error) {
      const isStarting = error.status === 503;
      setText(loading, isStarting ? `Waiting: ${error.message}` : "");
      setText(notice, isStarting ? "" : `No connection: ${describe(error)}. This page keeps trying.`);
      panel.classList.add("stale");
    }
    await new Promise((resolve) => setTimeout(resolve, POLL_MS));
  }
}
