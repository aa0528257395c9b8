// Calls the server, and asks for its key when it wants one. The key lasts only as long as the page.

const dialog = document.getElementById("key-prompt");
const field = document.getElementById("key");
let key = "";
let asking = null;

/** Requests that are refused together share one prompt. */
function askForKey() {
  asking ??= new Promise((resolve) => {
    document.getElementById("key-note").textContent = key ? "That key was not accepted." : "";
    dialog.addEventListener("close", () => {
      key = field.validity.valid ? field.value.trim() : "";
      field.value = "";
      asking = null;
      resolve();
    }, { once: true });
    dialog.showModal();
  });
  return asking;
}

/** `patience` is how many milliseconds the server has to answer. */
export async function request(route, { patience, ...options } = {}) {
  for (;;) {
    const sent = key;
    const response = await fetch(route, { signal: patience && AbortSignal.timeout(patience), ...options, headers: sent ? { "x-api-key": sent } : {} });
    if (response.ok) return response;
    if (response.status !== 401) {
      const body = await response.json().catch(() => null);
      throw Object.assign(new Error(body?.error?.message ?? `the server answered ${response.status}`), { code: body?.error?.code, status: response.status });
    }
    if (sent === key) await askForKey();
  }
}

export async function post(route, fields) {
  return (await request(route, { method: "POST", body: JSON.stringify(fields) })).json();
}

/** The chunks of a streamed reply. */
export async function* reply(fields, signal) {
  const body = JSON.stringify({ ...fields, stream: true, return_progress: true });
  const response = await request("v1/chat/completions", { method: "POST", body, signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (;;) {
    const { value, done } = await reader.read();
    if (done) throw new Error("the connection was lost");
    const events = (unfinished + value).split("\n\n");
    unfinished = events.pop();
    for (const data of events.map((event) => event.slice("data: ".length))) {
      if (data === "[DONE]") return;
      const chunk = JSON.parse(data);
      if (chunk.error) throw Object.assign(new Error(chunk.error.message), { code: chunk.error.code });
      yield chunk;
    }
  }
}

export function describe(error) {
  if (error.name === "TimeoutError") return "the server does not answer";
  // The place of a field in the request means nothing to the reader.
  return error instanceof TypeError ? "the server cannot be reached" : error.message.replace(/^`?messages\S*\s+/, "");
}
