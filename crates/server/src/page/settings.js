// The model, the system prompt and the sampling options.

import { byId, element } from "./dom.js";

const [picker, dialog, form] = ["model", "settings", "settings-form"].map(byId);
const STORED = "dewar.settings.1";
const inputs = [...form.elements].filter((input) => input.name);
let writers = [];
let isKept = false;
let preferred = null;

export const model = () => writers.find((one) => one.name === picker.value);

export function offer(models) {
  writers = models.filter((one) => one.capabilities.includes("completion"));
  const names = writers.map((one) => one.name);
  if (JSON.stringify(names) === JSON.stringify([...picker.options].map((option) => option.value))) return;
  const chosen = [picker.value, preferred].find((name) => names.includes(name)) ?? names[0];
  picker.replaceChildren(...names.map((name) => element("option", { value: name, selected: name === chosen }, name)));
}

/** A request's fields. An option that is left empty is the model's own. */
export function fields(messages) {
  const given = inputs.filter((input) => input.value.trim());
  const { system, ...options } = Object.fromEntries(given.map(({ name, type, value }) => [name, type === "number" ? Number(value) : value]));
  return { ...options, model: model()?.name, messages: system ? [{ role: "system", content: system }, ...messages] : messages };
}

export function startKeeping() {
  const stored = JSON.parse(localStorage.getItem(STORED)) ?? {};
  for (const input of inputs) input.value ||= stored[input.name] ?? "";
  [isKept, preferred] = [true, stored.model];
}

function keep() {
  const values = Object.fromEntries(inputs.map((input) => [input.name, input.value]));
  if (isKept) localStorage.setItem(STORED, JSON.stringify({ ...values, model: picker.value }));
}

picker.addEventListener("change", keep);
form.addEventListener("input", keep);
dialog.addEventListener("close", keep);
byId("show-settings").addEventListener("click", () => dialog.showModal());
