// Calls to the server. The key lasts as long as the tab.

function askForKey() {
  const dialog = document.getElementById("key");
  dialog.returnValue = "";
  dialog.showModal();
  return new Promise((resolve) => {
    dialog.addEventListener("close", () => resolve(dialog.returnValue && dialog.querySelector("input").value), { once: true });
  });
}

export async function call(path, body, signal) {
  for (;;) {
    const headers = { Authorization: `Bearer ${sessionStorage.getItem("key") ?? ""}` };
    const request = body ? { method: "POST", body: JSON.stringify(body) } : {};
    const reply = await fetch(path, { ...request, headers, signal });
    if (reply.ok) return reply;
    const key = reply.status === 401 && (await askForKey());
    if (!key) throw new Error((await reply.json().catch(() => null))?.error?.message ?? `Status ${reply.status}.`);
    sessionStorage.setItem("key", key.trim());
  }
}

// Yields the events of a chat's answer.
export async function* answer(request, signal) {
  const reply = await call("v1/chat/completions", { ...request, stream: true, return_drafts: true }, signal);
  const reader = reply.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = ""; ; ) {
    const { value, done } = await reader.read();
    if (done) throw new TypeError("The stream was cut.");
    const lines = (rest + value).split("\n");
    rest = lines.pop();
    for (const line of lines.filter((each) => each.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const event = JSON.parse(line.slice(6));
      if (event.error) throw new Error(event.error.message);
      yield event;
    }
  }
}

export const explain = (error) =>
  error instanceof TypeError ? "The server cannot be reached. Start it again, and then regenerate." : error.message;

export const markdown = async (text) => (await (await call("page/render", { text })).json()).html;
