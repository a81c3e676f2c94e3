// The chat: what is sent, and what the controls do.

import { answer, call, explain } from "./api.js";
import { AnswerView, button, element, pictures, questionView } from "./messages.js";
import { allChats, deleteChat, prefer, preferences, saveChat } from "./store.js";

const SAVE_PAUSE_MS = 1000;
const byId = (id) => document.getElementById(id);
const randomWord = () => crypto.getRandomValues(new Uint32Array(1))[0];
const tell = (text) => (byId("notice").textContent = text);

let chat, running, attached = [];
const views = new Map();

async function save(saved) {
  saved.changed = Date.now();
  await saveChat(saved).catch((error) => tell(`The browser did not keep this chat: ${error.message}`));
}

async function listChats() {
  const rows = (await allChats()).map((each) => {
    const title = each.messages[0].content.slice(0, 80) || "An image";
    const opener = Object.assign(button(title, () => open(each)), { ariaCurrent: each.id === chat.id });
    const remove = async () => {
      if (!confirm(`Delete "${title}"?`)) return;
      if (each.id === chat.id) await open();
      await deleteChat(each.id);
      listChats();
    };
    return element("li", {}, opener, Object.assign(button("\u00d7", remove), { ariaLabel: `Delete ${title}` }));
  });
  byId("chats").replaceChildren(...rows);
}

async function open(stored) {
  await stop();
  chat = stored?.id === chat?.id && stored ? chat : stored ?? { id: `${Date.now()}-${randomWord()}`, messages: [] };
  history.replaceState(null, "", `#${chat.id}`);
  showMenu(false);
  draw();
  listChats();
  byId("input").focus();
}

function draw() {
  const view = (message, at) => {
    if (message.role === "user") return questionView(message, (content) => ask(at, { ...message, content }));
    const actions = { regenerate: () => ask(at), compare: () => compare(message, at) };
    views.set(message, views.get(message) ?? new AnswerView(message, actions));
    return views.get(message).root;
  };
  byId("welcome").hidden = chat.messages.length > 0;
  byId("messages").replaceChildren(...chat.messages.map(view));
}

function sent({ role, content, reasoning, images = [] }) {
  const parts = [...images.map((url) => ({ type: "image_url", image_url: { url } })), { type: "text", text: content }];
  return { role, content: images.length ? parts : content, reasoning_content: reasoning || undefined };
}

function requestFor({ model, settings: { system, ...sampler } }, at) {
  const earlier = chat.messages.slice(0, at).filter((each) => each.content || each.images?.length).map(sent);
  return { model, ...sampler, messages: system ? [{ role: "system", content: system }, ...earlier] : earlier };
}

async function stop() {
  running?.controller.abort();
  await running?.finished;
}

// Runs one request at a time, and keeps whatever has come of it.
function run(message, work) {
  const controller = new AbortController(), own = chat;
  const busy = (is) => {
    [byId("send").hidden, byId("stop").hidden, views.get(message).root.ariaBusy] = [is, !is, is];
    views.get(message).update();
  };
  const saving = setInterval(() => save(own), SAVE_PAUSE_MS);
  const finished = work(controller.signal)
    .catch((error) => {
      delete message.plain;
      if (error.name !== "AbortError") message.problem = explain(error);
      else message.isStopped = !message.timings;
    })
    .finally(async () => {
      clearInterval(saving);
      await save(own);
      running = undefined;
      busy(false);
      listChats();
    });
  running = { controller, finished };
  delete message.problem;
  busy(true);
}

// Drops the messages from `at` on, and answers.
async function ask(at, question) {
  await stop();
  const settings = { seed: randomWord(), ...preferences.settings };
  const message = { role: "assistant", content: "", reasoning: "", rounds: [], model: byId("model").value, settings };
  chat.messages = [...chat.messages.slice(0, at), ...(question ? [question] : []), message];
  draw();
  byId("scroller").scrollTop = 0;
  save(chat).then(listChats);
  run(message, async (signal) => {
    for await (const { choices, round, timings } of answer(requestFor(message, -1), signal)) {
      message.content += choices[0].delta.content ?? "";
      message.reasoning += choices[0].delta.reasoning_content ?? "";
      message.rounds.push(...(round ? [round] : []));
      message.timings = timings;
      views.get(message).update();
    }
  });
}

async function compare(message, at) {
  await stop();
  message.plain = {};
  run(message, async (signal) => {
    let [content, reasoning, ms] = ["", "", 0];
    for await (const { choices, timings } of answer({ ...requestFor(message, at), max_draft_tokens: 0 }, signal)) {
      content += choices[0].delta.content ?? "";
      reasoning += choices[0].delta.reasoning_content ?? "";
      ms = timings?.predicted_ms;
    }
    message.plain = { ms, isSame: content === message.content && reasoning === message.reasoning };
  });
}

function attach(files) {
  for (const file of [...files].filter((each) => each.type.startsWith("image/"))) {
    const reader = new FileReader();
    reader.onload = () => showAttached([...attached, reader.result]);
    reader.readAsDataURL(file);
  }
}

function showAttached(images) {
  attached = images;
  const without = (at) => () => showAttached(attached.filter((_, other) => other !== at));
  const removable = (picture, at) => Object.assign(button(picture, without(at)), { ariaLabel: "Remove this image" });
  byId("attached").replaceChildren(...pictures(attached).map(removable));
}

function showMenu(isOpen) {
  byId("menu").ariaExpanded = isOpen;
  document.body.classList.toggle("menu-open", isOpen);
}

function showDrafts(isOn) {
  byId("show-drafts").checked = isOn;
  document.body.classList.toggle("drafts", isOn);
  prefer({ showsDrafts: isOn });
}

async function listModels() {
  const names = (await (await call("v1/models")).json()).data.map((model) => model.id);
  byId("model").replaceChildren(...names.map((name) => new Option(name, name, false, name === preferences.model)));
}

const fields = [...byId("settings").querySelectorAll("[name]")];
for (const field of fields) field.value = preferences.settings?.[field.name] ?? "";
byId("settings").onchange = () => {
  const stated = fields.filter((field) => field.value.trim() && field.checkValidity());
  const entry = ({ name, type, value }) => [name, type === "number" ? Number(value) : value];
  prefer({ settings: Object.fromEntries(stated.map(entry)) });
};
byId("composer").onsubmit = (event) => {
  event.preventDefault();
  const content = byId("input").value;
  if (running || !(content.trim() || attached.length)) return;
  ask(chat.messages.length, { role: "user", content, images: attached });
  byId("input").value = "";
  showAttached([]);
};
byId("input").onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  byId("composer").requestSubmit();
};
byId("input").onpaste = (event) => attach(event.clipboardData.files);
document.onkeydown = (event) => event.key === "Escape" && !document.querySelector("dialog[open]") ? (showMenu(false), stop()) : true;
byId("stop").onclick = () => stop().then(() => byId("input").focus());
byId("new-chat").onclick = () => open();
byId("menu").onclick = () => showMenu(!document.body.classList.contains("menu-open"));
byId("scroller").onclick = () => showMenu(false);
byId("model").onchange = ({ target }) => prefer({ model: target.value });
byId("show-drafts").onchange = ({ target }) => showDrafts(target.checked);
byId("open-settings").onclick = () => byId("settings").showModal();

showDrafts(preferences.showsDrafts ?? false);
await open((await allChats().catch(() => [])).find((each) => `#${each.id}` === location.hash));
await listModels().catch((error) => tell(explain(error)));
