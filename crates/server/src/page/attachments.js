// The images and PDFs that wait to go with the next message. They are picked, pasted or dropped.

import { element } from "./markdown.js";

const [tray, picker, attach] = ["tray", "picker", "attach"].map((id) => document.getElementById(id));
/** Each is a part of a message, with what shows it. */
let waiting = [];

function asDataUrl(file) {
  return new Promise((resolve, reject) => {
    const reader = Object.assign(new FileReader(), { onload: () => resolve(reader.result), onerror: () => reject(reader.error) });
    reader.readAsDataURL(file);
  });
}

async function add(files) {
  for (const file of [...files]) {
    const [name, url] = [file.name, await asDataUrl(file).catch(() => null)];
    if (url === null) continue;
    const isImage = file.type.startsWith("image/");
    const part = isImage ? { type: "image_url", image_url: { url } } : { type: "file", file: { filename: name, file_data: url } };
    const view = () => (isImage ? element("img", { src: url, alt: name }) : element("span", { className: "file" }, name));
    restore([{ name, part, view }]);
  }
}

function draw() {
  tray.replaceChildren(...waiting.map((item) => {
    const remove = () => [(waiting = waiting.filter((other) => other !== item)), draw()];
    return element("button", { type: "button", title: "Remove", ariaLabel: `Remove ${item.name}`, onclick: remove }, item.view());
  }));
}

export function restore(items) {
  waiting.push(...items);
  draw();
}

export function take() {
  const items = waiting.splice(0);
  draw();
  return items;
}

attach.addEventListener("click", () => picker.click());
picker.addEventListener("change", () => add(picker.files).then(() => (picker.value = "")));
document.addEventListener("paste", (event) => add(event.clipboardData.files));
document.addEventListener("dragover", (event) => event.dataTransfer.types.includes("Files") && event.preventDefault());
document.addEventListener("drop", (event) => {
  if (event.dataTransfer.files.length) event.preventDefault();
  add(event.dataTransfer.files);
});
