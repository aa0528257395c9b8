// The images and PDFs that wait to go with the next message. They are picked, pasted or dropped.

import { describe, post } from "./api.js";
import { button, byId, element } from "./dom.js";
import * as settings from "./settings.js";

const [tray, picker, attach, notice] = ["tray", "picker", "attach", "file-notice"].map(byId);
/** Each has a `name`, a data `url`, the `model` that it was checked for, and a `warning` if that will not see all of it. */
let waiting = [];
let refusals = [];
/** Files are read and checked in turn, and a message waits for them. */
let work = Promise.resolve();

const isImage = (file) => file.url.startsWith("data:image/");

export function part(file) {
  return isImage(file) ? { type: "image_url", image_url: { url: file.url } } : { type: "file", file: { filename: file.name, file_data: file.url } };
}

export function view(file) {
  return isImage(file) ? element("img", { src: file.url, alt: file.name }) : element("span", { className: "file" }, file.name);
}

function asDataUrl(file) {
  return new Promise((resolve, reject) => {
    const reader = Object.assign(new FileReader(), { onload: () => resolve(reader.result), onerror: () => reject(reader.error) });
    reader.readAsDataURL(file);
  });
}

/** Asks the server what the model would get of a file. It throws if the server refuses the file. */
export async function check(file) {
  const model = settings.model()?.name;
  if (model && file.model === model) return;
  try {
    const answer = await post("apply-template", { model, messages: [{ role: "user", content: [part(file)] }] });
    file.model = model;
    const unseen = isImage(file) ? "cannot see pictures" : "can read only the text in a PDF";
    file.warning = answer.has_unseen_files ? `${file.name}: this model ${unseen}, so it will miss ${isImage(file) ? "this one" : "all or part of this file"}.` : "";
  } catch (error) {
    if (error.status === 400) throw error;
  }
}

function draw() {
  tray.replaceChildren(...waiting.map((file) => {
    const remove = () => [(waiting = waiting.filter((other) => other !== file)), draw()];
    return button(view(file), remove, { title: `Remove ${file.name}`, ariaLabel: `Remove ${file.name}` });
  }));
  notice.textContent = [...refusals, ...waiting.map((file) => file.warning)].filter(Boolean).join("\n");
}

function add([...picked]) {
  if (picked.length) refusals = [];
  for (const source of picked) {
    work = work.then(async () => {
      const file = { name: source.name, url: await asDataUrl(source) };
      await check(file);
      waiting.push(file);
    }).catch((error) => refusals.push(`${source.name} was not attached: ${describe(error)}`)).then(draw);
  }
}

export async function take() {
  await work;
  const files = waiting.splice(0);
  refusals = [];
  draw();
  return files;
}

attach.addEventListener("click", () => picker.click());
picker.addEventListener("change", () => [add(picker.files), (picker.value = "")]);
byId("model").addEventListener("change", () => (work = work.then(() => Promise.allSettled(waiting.map(check))).then(draw)));
document.addEventListener("paste", (event) => add(event.clipboardData.files));
document.addEventListener("dragover", (event) => event.dataTransfer.types.includes("Files") && event.preventDefault());
document.addEventListener("drop", (event) => {
  if (event.dataTransfer.files.length) event.preventDefault();
  add(event.dataTransfer.files);
});
