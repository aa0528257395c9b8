// Builds elements from the server's layout of a reply. Text only ever becomes text nodes.

import { request } from "./api.js";
import { copy, element } from "./dom.js";

const PAUSE_MS = 50;

function codeBlock(language, code) {
  const bar = element("div", {}, element("span", {}, language || "text"), element("button", { type: "button" }, "Copy"));
  return element("div", { className: "code" }, bar, element("pre", { tabIndex: 0 }, code));
}

function build(steps) {
  const open = [element("div")];
  for (const step of steps) {
    if (step === null) {
      open.pop();
    } else if (typeof step === "string") {
      open.at(-1).append(step);
    } else {
      const [tag, properties] = step;
      const made = tag === "pre" ? element("code") : element(tag, properties);
      open.at(-1).append(tag === "pre" ? codeBlock(properties.title, made) : made);
      open.push(made);
    }
  }
  open[0].normalize();
  return open[0];
}

/** Nodes stay where they can, so that a press, the focus and a selection last while the reply grows. */
function patch(shown, fresh) {
  const nodes = [...fresh.childNodes];
  nodes.forEach((node, at) => {
    const old = shown.childNodes[at];
    if (!old) shown.append(node);
    else if (old.nodeName === "BUTTON" && node.nodeName === "BUTTON") return;
    else if (old instanceof Text && node instanceof Text && node.data.startsWith(old.data)) old.appendData(node.data.slice(old.length));
    else if (old.cloneNode().isEqualNode(node.cloneNode())) patch(old, node);
    else old.replaceWith(node);
  });
  while (shown.childNodes.length > nodes.length) shown.lastChild.remove();
}

export class Markdown {
  node = element("div", { className: "answer" });
  wanted = null;
  isDrawing = false;

  constructor() {
    this.node.addEventListener("click", ({ target }) => {
      if (target.matches(".code button")) copy(target.closest(".code").querySelector("pre").textContent, target);
    });
  }

  /** Code is highlighted once the text is whole, since that takes time from the model. */
  async show(text, { isWhole, asSource }) {
    this.wanted = { text, isWhole, asSource };
    if (this.isDrawing) return;
    for (this.isDrawing = true; this.wanted; await new Promise((resolve) => setTimeout(resolve, PAUSE_MS))) {
      const { text: body, isWhole: highlights, asSource: isPlain } = this.wanted;
      this.wanted = null;
      const source = [["p", { className: "source" }], body, null];
      const laidOut = async () => (await request(`page/markdown${highlights ? "?highlight" : ""}`, { method: "POST", body, patience: 10_000 })).json();
      patch(this.node, build(!body ? [] : isPlain ? source : await laidOut().catch(() => source)));
    }
    this.isDrawing = false;
  }
}
