// The conversations that this browser keeps, and their list.

import { button, byId, element } from "./dom.js";

const [dialog, list, show, notice] = ["chats", "chat-list", "show-chats", "store-notice"].map(byId);
const [DATABASE, VERSION, TABLE] = ["dewar", 1, "conversations"];
/** It is never opened for a private server. */
let database = null;

const done = (request) => new Promise((resolve, reject) => {
  Object.assign(request, { onsuccess: () => resolve(request.result), onerror: () => reject(request.error) });
});
const warn = (error) => void (notice.textContent = `This browser does not keep the conversation: ${error.message}`);

async function use(mode, action) {
  if (!database) return undefined;
  const transaction = database.transaction(TABLE, mode);
  // A full disk shows only here.
  transaction.onabort = () => warn(transaction.error);
  return done(action(transaction.objectStore(TABLE))).catch(warn);
}

export const fresh = (turns = []) => ({ id: crypto.getRandomValues(new Uint32Array(2)).join("-"), turns });
export const find = (id) => use("readonly", (table) => table.get(id));

export function save(conversation) {
  if (!conversation.turns.length) return use("readwrite", (table) => table.delete(conversation.id));
  return conversation.isDeleted || use("readwrite", (table) => table.put({ ...conversation, updated: Date.now() }));
}

export async function startKeeping({ open, deleted }) {
  const opening = indexedDB.open(DATABASE, VERSION);
  opening.onupgradeneeded = () => opening.result.createObjectStore(TABLE, { keyPath: "id" });
  database = await done(opening).catch(warn);

  async function draw() {
    const all = (await use("readonly", (table) => table.getAll())) ?? [];
    list.replaceChildren(...all.sort((a, b) => b.updated - a.updated).map((one) => {
      const title = one.turns[0].text.trim().slice(0, 80) || (one.turns[0].files?.[0]?.name ?? "Untitled");
      const when = element("small", {}, new Date(one.updated).toLocaleString([], { dateStyle: "short", timeStyle: "short" }));
      const remove = () => [deleted(one.id), use("readwrite", (table) => table.delete(one.id)).then(draw)];
      return element("li", {}, button(title, () => [dialog.close(), open(one)]), when, button("Delete", remove, { ariaLabel: `Delete ${title}` }));
    }));
  }

  show.addEventListener("click", () => draw().then(() => dialog.showModal()));
  show.hidden = !database;
}
