// Small helpers for the document.

export const byId = (id) => document.getElementById(id);

export function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

export const button = (label, onclick, properties) => element("button", { type: "button", onclick, ...properties }, label);

/** Leaves the same text alone, and with it the reader's selection. */
export function setText(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

export async function copy(text, pressed) {
  // Browsers offer the newer clipboard only on loopback or over HTTPS.
  if (navigator.clipboard) {
    await navigator.clipboard.writeText(text);
  } else {
    const holder = document.body.appendChild(element("textarea", { className: "unseen", value: text }));
    holder.select();
    document.execCommand("copy");
    holder.remove();
  }
  pressed.textContent = "Copied";
  setTimeout(() => (pressed.textContent = "Copy"), 1500);
}

/** Grows a text box with its text, as far as its style allows. */
export function fit(box) {
  box.style.height = "auto";
  box.style.height = `${box.scrollHeight + 2}px`;
}
