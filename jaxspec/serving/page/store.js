// Chats, one record each, so that tabs do not overwrite each other's.

const FORMAT_VERSION = 1;

const settled = (request) =>
  new Promise((resolve, reject) => {
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });

const opening = indexedDB.open("jaxspec", FORMAT_VERSION);
opening.onupgradeneeded = () => opening.result.createObjectStore("chats", { keyPath: "id" });
const database = settled(opening);

const chats = async (mode) => (await database).transaction("chats", mode).objectStore("chats");

export const allChats = async () => (await settled((await chats("readonly")).getAll())).sort((a, b) => b.changed - a.changed);
export const saveChat = async (chat) => settled((await chats("readwrite")).put(chat));
export const deleteChat = async (id) => settled((await chats("readwrite")).delete(id));

export const preferences = JSON.parse(localStorage.getItem("preferences") ?? "{}");

export function prefer(changes) {
  localStorage.setItem("preferences", JSON.stringify(Object.assign(preferences, changes)));
}
