// A group's episodes side by side, early and late, with each token coloured by one of its numbers.

const MEASURES = {
  entropy: { label: "Entropy", signed: false, meaning: "how unsure the policy was, in nats" },
  kl: { label: "KL", signed: true, meaning: "log-probability less the reference's" },
  advantage: { label: "Advantage", signed: true, meaning: "what the update pushes up or down" },
};

function shade(value, measure, limit) {
  const hue = MEASURES[measure].signed ? (value < 0 ? "negative" : "positive") : "heat";
  return `rgb(var(--${hue}) / ${(0.6 * Math.min(1, Math.abs(value ?? 0) / limit)).toFixed(2)})`;
}

/** Where the colours saturate. One limit serves all of a run's steps, so early and late can be compared. */
function colourLimit(episodes, measure) {
  const values = episodes.flatMap((episode) => episode.turns.flatMap((turn) => turn.tokens[measure] ?? []));
  const sizes = values.filter(Boolean).map(Math.abs).sort((a, b) => a - b);
  return sizes[Math.floor(sizes.length * 0.95)] ?? 1;
}

function messages(prompt, role) {
  if (!prompt) return [];
  const text = (value) => (typeof value === "string" ? value : value && JSON.stringify(value));
  return (typeof prompt === "string" ? [{ role, content: prompt }] : prompt).map((message) =>
    el("div", { class: "message" }, el("span", { class: "role" }, message.role), text(message.content), text(message.tool_calls)),
  );
}

function tokenSpans(tokens, paint) {
  const numbers = ["entropy", "kl", "advantage", "reward", "value"].filter((name) => tokens[name]);
  return tokens.text.map((text, place) => {
    const title = [`token ${tokens.id[place]}`, ...numbers.map((name) => `${name} ${number(tokens[name][place])}`)];
    const attributes = {
      class: tokens.above_threshold?.[place] ? "token above" : "token",
      style: `background: ${paint(tokens, place)}`,
      title: title.join("\n"),
    };
    return el("span", attributes, text.replaceAll("\n", "↵\n"));
  });
}

/** What a turn was read as, where that is more than its text. Older records have no message. */
function reading(message) {
  const line = (label, text, kind = "") => el("div", { class: `reading ${kind}` }, el("span", { class: "role" }, label), text);
  return [
    message?.reasoning_content && line("answer", message.content || "none"),
    message?.tool_calls?.map((call) => line("call", `${call.function.name} ${JSON.stringify(call.function.arguments)}`)),
    message?.invalid_tool_calls?.map((call) => line("invalid call", call.error, "bad")),
  ];
}

function episodeCard(episode, paint) {
  const sources = Object.entries(episode.rewards).map(([name, value]) => `${name} ${number(value)}`);
  const turns = episode.turns.map((turn) => [
    turn.parent != null && el("div", { class: "note" }, turn.parent < 0 ? "a new context" : `continuing turn ${turn.parent}`),
    messages(turn.observation, "environment"),
    el(
      "div",
      { class: "action" },
      tokenSpans(turn.tokens, paint),
      turn.reward != null && el("span", { class: "turn-reward" }, `turn reward ${number(turn.reward)}`),
    ),
    reading(turn.message),
  ]);
  const ending = episode.truncated ? "cut off" : episode.stop_reason.replaceAll("_", " ");
  return el(
    "article",
    { class: "episode" },
    el(
      "div",
      { class: "verdict" },
      el("b", {}, episode.reward == null ? "unscored" : `reward ${number(episode.reward)}`),
      el("span", { class: episode.truncated || episode.error ? "bad" : "" }, ending),
    ),
    sources.length > 1 && el("div", { class: "note" }, sources.join(" · ")),
    el("div", { class: "turns" }, turns, messages(episode.final_observation, "environment"), messages(episode.error, "error")),
  );
}

function stepPane(label, episodes, steps, selected, paint, onChoose) {
  const shown = episodes.filter((episode) => episode.step === steps[selected]);
  const groups = [...new Set(shown.map((episode) => episode.group))].map((group) => {
    const members = shown.filter((episode) => episode.group === group);
    members.sort((a, b) => (b.reward ?? -Number.MAX_VALUE) - (a.reward ?? -Number.MAX_VALUE));
    return el(
      "div",
      { class: members.length > 1 ? "group" : "group single" },
      el("div", { class: "prompt" }, messages(members[0].prompt, "prompt")),
      el("div", { class: "members" }, members.map((episode) => episodeCard(episode, paint))),
    );
  });
  const threshold = shown[0].entropy_threshold;
  return el(
    "div",
    { class: "card pane" },
    el(
      "div",
      { class: "heading" },
      el("h3", {}, label),
      threshold != null &&
        el("span", { class: "note" }, el("span", { class: "above" }, "underlined"), `: entropy ≥ ${number(threshold)}, the threshold`),
      choice(`${label} step`, steps.map((step) => `step ${step}`), selected, onChoose),
    ),
    el("div", { class: "groups" }, groups),
  );
}

function showEpisodes(section, allRuns) {
  const runs = allRuns.filter((run) => run.episodes.length);
  if (!runs.length) {
    return show(section, heading("Episodes"), note("No episodes were saved. The EpisodeLog callback saves them."));
  }
  const view = { run: 0, measure: "entropy", Early: 0, Late: Infinity };
  function update(change) {
    const { episodes } = runs[Object.assign(view, change).run];
    const steps = [...new Set(episodes.map((episode) => episode.step))];
    const has = (measure) => episodes.some((episode) => episode.turns.some((turn) => turn.tokens[measure]));
    const measure = has(view.measure) ? view.measure : "entropy";
    const limit = colourLimit(episodes, measure);
    const paint = (tokens, place) => shade(tokens[measure]?.[place], measure, limit);

    const low = MEASURES[measure].signed ? -limit : 0;
    const ramp = `linear-gradient(to right, ${[low, (low + limit) / 2, limit].map((value) => shade(value, measure, limit))})`;
    const scale = el("span", { class: "note scale" }, `${MEASURES[measure].meaning}: ${number(low, 2)}`, swatch(ramp), number(limit, 2));
    const buttons = Object.entries(MEASURES).map(([name, { label }]) => {
      const state = { "aria-pressed": name === measure, ...(!has(name) && { disabled: "" }) };
      return el("button", { ...state, click: () => update({ measure: name }) }, label);
    });
    const picker = allRuns.length > 1 && choice("Run", runs.map((run) => run.name), view.run, (run) => update({ run }));
    const panes = ["Early", "Late"].slice(0, steps.length).map((label) => {
      const selected = Math.min(view[label], steps.length - 1);
      return stepPane(label, episodes, steps, selected, paint, (place) => update({ [label]: place }));
    });
    show(
      section,
      heading("Episodes", scale, el("div", { class: "switch" }, buttons), picker),
      el("div", { class: "panes" }, panes),
    );
  }
  update({});
}
