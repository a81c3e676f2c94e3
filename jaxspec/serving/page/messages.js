// How a message looks. Only the server's rendering of Markdown is ever set as HTML.

import { markdown } from "./api.js";

const RENDER_PAUSE_MS = 200;

export function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children.filter(Boolean));
  return made;
}

export const button = (label, onclick) => element("button", { type: "button", onclick }, label);

export const pictures = (images = []) => images.map((src) => element("img", { src, alt: "An attached image" }));

export function copyButton(text) {
  return button("Copy", async ({ target }) => {
    if (navigator.clipboard) await navigator.clipboard.writeText(text());
    else {  // A page beyond localhost has none without TLS.
      const field = document.body.appendChild(element("textarea", { value: text() }));
      field.select();
      document.execCommand("copy");
      field.remove();
    }
    target.textContent = "Copied";
    setTimeout(() => (target.textContent = "Copy"), 1200);
  });
}

function roundView({ accepted, own, rejected }) {
  const last = element("span", {}, own);
  if (rejected) {
    Object.assign(last, { className: "missed", tabIndex: 0 });
    last.dataset.guess = `Guessed: ${rejected.replaceAll("\n", "\u21b5").slice(0, 60)}`;
  }
  return [accepted && element("span", { className: "accepted" }, accepted), last].filter(Boolean);
}

function figures({ timings }) {
  if (!timings) return "";
  const speed = `${timings.predicted_per_second.toFixed(1)} a second`;
  return `${timings.predicted_n} tokens \u00b7 ${timings.tokens_per_round.toFixed(2)} a round \u00b7 ${speed}`;
}

function comparisonView({ timings, plain }) {
  const longest = Math.max(timings.predicted_ms, plain.ms ?? 0);
  const bar = (label, ms) => [
    element("span", {}, label),
    element("progress", ms === undefined ? { ariaLabel: label } : { max: longest || 1, value: ms, ariaLabel: label }),
    element("b", {}, ms === undefined ? "" : `${(ms / 1000).toFixed(2)} s`),
  ];
  const gain = `${(plain.ms / timings.predicted_ms || 1).toFixed(2)} times the speed with drafts.`;
  const verdict = plain.isSame ? `The same text, at ${gain}` : "The texts differ.";
  const bars = [...bar("With drafts", timings.predicted_ms), ...bar("Without", plain.ms)];
  return [...bars, element("p", {}, plain.ms === undefined ? "Answering again without drafts." : verdict)];
}

export class AnswerView {
  #shownRounds = 0;
  #rendering = false;

  constructor(message, actions) {
    this.message = message;
    this.thought = element("div");
    this.reasoning = element("details", { className: "reasoning" }, element("summary", {}, "Reasoning"), this.thought);
    this.text = element("div", { className: "markdown" });
    this.rounds = element("div", { className: "rounds" });
    this.problem = element("p", { className: "problem", role: "alert" });
    this.comparison = element("div", { className: "comparison" });
    this.figures = element("span", { className: "figures" });
    this.compare = button("Compare without drafts", actions.compare);
    const tools = [copyButton(() => message.content), button("Regenerate", actions.regenerate), this.compare];
    const name = element("div", { className: "author" }, message.model);
    const parts = [name, this.reasoning, this.text, this.rounds, this.problem, this.comparison];
    this.root = element("article", { className: "assistant" }, ...parts, element("footer", {}, ...tools, this.figures));
    this.update();
  }

  update() {
    const { message } = this;
    this.reasoning.hidden = !message.reasoning;
    this.thought.textContent = message.reasoning;
    this.rounds.append(...message.rounds.slice(this.#shownRounds).flatMap(roundView));
    this.#shownRounds = message.rounds.length;
    this.problem.textContent = message.problem ?? "";
    this.figures.textContent = message.isStopped ? "Stopped" : figures(message);
    this.compare.hidden = !message.timings;
    this.comparison.replaceChildren(...(message.plain ? comparisonView(message) : []));
    if (!this.#rendering) this.#render();
  }

  async #render() {
    this.#rendering = true;
    while (this.shownText !== this.message.content) {
      const text = (this.shownText = this.message.content);
      try {
        this.text.innerHTML = text && (await markdown(text));
      } catch {
        this.text.replaceChildren(element("div", { className: "plain" }, text));
      }
      for (const link of this.text.querySelectorAll("a")) Object.assign(link, { target: "_blank", rel: "noopener noreferrer" });
      for (const code of this.text.querySelectorAll("pre > code")) code.before(copyButton(() => code.textContent));
      await new Promise((resume) => setTimeout(resume, RENDER_PAUSE_MS));
    }
    this.#rendering = false;
  }
}

export function questionView(message, onEdit) {
  const bubble = element("div", { className: "plain" }, ...pictures(message.images), message.content);
  const root = element("article", { className: "user" });
  const show = () => root.replaceChildren(bubble, element("footer", {}, copyButton(() => message.content), button("Edit", edit)));
  function edit() {
    const field = element("textarea", { value: message.content, rows: 4, ariaLabel: "Edited message" });
    const save = () => field.value.trim() && onEdit(field.value);
    root.replaceChildren(field, element("footer", {}, button("Cancel", show), button("Send again", save)));
    field.focus();
  }
  show();
  return root;
}
