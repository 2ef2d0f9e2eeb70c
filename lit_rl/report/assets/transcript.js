// One episode: its messages, and its turns token by token.

const MEASURES = {
  entropy: { label: "Entropy", signed: false, meaning: "how unsure the policy was, in nats" },
  kl: { label: "KL", signed: true, meaning: "log-probability less the reference's" },
  advantage: { label: "Advantage", signed: true, meaning: "what the update pushes up or down" },
};

function shade(value, measure, limit) {
  const hue = MEASURES[measure].signed ? (value < 0 ? "negative" : "positive") : "heat";
  return `rgb(var(--${hue}) / ${(0.6 * Math.min(1, Math.abs(value ?? 0) / limit)).toFixed(2)})`;
}

const asText = (value) => (typeof value === "string" || value == null ? value : JSON.stringify(value));
const labelled = (kind, label, ...content) => el("div", { class: kind }, el("span", { class: "role" }, label), content);

/** A message's tool calls. Those in a prompt come from the user's data, and may have any shape. */
function calls({ tool_calls, invalid_tool_calls }) {
  const text = (call) => (call?.function ? `${call.function.name} ${asText(call.function.arguments) ?? ""}` : asText(call));
  return [
    [tool_calls ?? []].flat().map((call) => labelled("reading", "call", text(call))),
    invalid_tool_calls?.map((call) => labelled("reading bad", "invalid call", call.error ?? call)),
  ];
}

/** A long text's first `head` and last `tail` characters, or a few lines, around a button for the rest. */
function folded(text, head = 240, tail = 360) {
  const characters = [...(text ?? "")];
  function reach(from, most) {
    let lines = 0;
    const end = from.findIndex((character, place) => place >= most || (character === "\n" && ++lines > most / 80));
    return end < 0 ? from.length : end;
  }
  const [start, end] = [reach(characters, head), characters.length - reach([...characters].reverse(), tail)];
  const middle = characters.slice(start, end).join("");
  if (end - start < 120 && middle.split("\n").length < 5) return text;
  const click = ({ target }) => target.replaceWith(middle);
  const button = el("button", { class: "more", click }, `… ${counted(end - start)} more characters`);
  return [characters.slice(0, start).join(""), button, characters.slice(end).join("")];
}

const thumbnails = {}; // by hash

function picture({ hash }) {
  const click = ({ target }) => target.classList.toggle("large");
  const attributes = { class: "thumbnail", src: thumbnails[hash], alt: `picture ${hash}`, click };
  return thumbnails[hash] ? el("img", attributes) : el("span", { class: "note" }, `[picture ${hash}, not shown]`);
}

/** A message's content. That is a list of parts if it has a picture. */
function content(given, ...lengths) {
  const parts = Array.isArray(given) && given.some((part) => part?.image?.hash) ? given : [given];
  return parts.map((part) => (part?.image?.hash ? picture(part.image) : folded(asText(part?.text ?? part), ...lengths)));
}

function messages(prompt, role) {
  if (!prompt) return [];
  const asMessage = (each) => (typeof each === "string" ? { role: each === prompt ? role : "", content: each } : each);
  return [prompt].flat().map(asMessage).map((message) =>
    labelled(
      "message",
      [message.role, message.name].filter(Boolean).join(" "),
      message.reasoning_content && el("span", { class: "reasoning" }, folded(asText(message.reasoning_content)), "\n"),
      ["system", "developer"].includes(message.role) ? content(message.content, 120, 0) : content(message.content),
      calls(message),
    ),
  );
}

/** An opening, whose question is in its last messages. Any long history before those is folded away. */
function opening(prompt) {
  const all = messages(prompt, "prompt");
  if (all.length <= 3) return all;
  return [el("details", {}, el("summary", {}, `${all.length - 2} earlier messages`), all.slice(0, -2)), all.slice(-2)];
}

/** What an episode was asked, and what would have been right. */
const task = ({ source, prompt, references }) => [
  source && labelled("source", "source", source),
  el("div", { class: "prompt" }, opening(prompt)),
  references?.map((reference) => labelled("reference", "reference", folded(asText(reference)))),
];

/** Whether each of some texts is part of the turn's reasoning. */
function inReasoning(texts, reasoning) {
  // The reasoning's own middle may have been left out, so it is found by its ends.
  const whole = texts.join("");
  const start = reasoning ? whole.indexOf(reasoning.slice(0, 40)) : -1;
  const last = whole.indexOf(reasoning?.slice(-40), whole.includes(reasoning) ? start + reasoning.length - 40 : start);
  let end = 0;
  return texts.map((text) => {
    end += text.length;
    return start >= 0 && last >= 0 && end > start && end - text.length < last + reasoning.slice(-40).length;
  });
}

/** A sampled turn, and what it was read as where that is more than its text. A `hint` was its given start. */
function action({ tokens, reward, message, omitted }, limits, hint) {
  const reasoning = inReasoning([hint || "", ...tokens.text], message.reasoning_content).slice(1);
  const measures = Object.keys(MEASURES).filter((name) => tokens[name] && limits[name]);
  // A token carries all its colours and the style sheet picks one, so switching rebuilds nothing.
  const spans = tokens.text.map((text, place) => {
    const kinds = ["token", tokens.above_threshold?.[place] && "above", reasoning[place] && "reasoning"];
    const style = measures.map((name) => `--${name}: ${shade(tokens[name][place], name, limits[name])}`).join(";");
    return el("span", { class: kinds.filter(Boolean).join(" "), style }, text.replaceAll("\n", "↵\n"));
  });
  function point(event) {
    const place = spans.indexOf(event.target);
    if (place < 0) return;
    const numbers = [...measures, "reward", "value"].filter((name) => tokens[name]);
    const rows = numbers.map((name) => [el("b", {}, number(tokens[name][place])), ` ${name}`]);
    showTip(event, event.target, [`token ${tokens.id[place]}`, ...rows]);
  }
  const pill = reward != null && el("span", { class: "turn-reward" }, `turn reward ${number(reward)}`);
  const given = hint && el("span", { class: "hint" }, el("span", { class: "role" }, "given"), hint.replaceAll("\n", "↵\n"));
  const [gapAt, gap] = omitted ?? [0, 0];
  const lacking = gap > 0 && el("div", { class: "omitted" }, `${counted(gap)} tokens are left out`);
  return [
    el("div", { class: "action", ...pointing(point) }, given, spans.slice(0, gapAt), lacking, spans.slice(gapAt), pill),
    message.reasoning_content && [
      !gap && reasoning.includes(true) && labelled("reading", "reasoning", `${sum(reasoning)} of ${reasoning.length} tokens, in italics`),
      labelled("reading", "answer", message.content || "none"),
    ],
    calls(message),
  ];
}

/** Why an episode failed and what it got instead, where no scrolling can hide it. */
function failureNotes({ failures, error, forfeited, reward, rewards }) {
  function outcome(kind) {
    const name = Object.keys(rewards).filter((name) => kind.startsWith(`the reward ${name} `)).sort().at(-1);
    if (name) return rewards[name] == null ? "That reward was left out." : `${number(rewards[name])} stands in for that reward.`;
    if (kind.startsWith("the reward ")) return "It is only logged, and changes no reward.";
    return reward == null ? "The episode was left out." : forfeited && "The episode was forfeited, and its reward is a stand-in.";
  }
  return [
    Object.entries(failures).map(([kind, reason]) =>
      el("div", { class: "failure" }, el("b", {}, kind), el("div", { class: "reason" }, folded(reason)), outcome(kind)),
    ),
    error && !Object.values(failures).includes(error.trim()) && el("details", {}, el("summary", {}, "Traceback"), el("div", { class: "action" }, error)),
  ];
}

/** `prompt` is given where an agent's or an environment's own differs from the one above its group. */
function episodeCard(episode, limits, prompt) {
  const rewards = Object.entries(episode.rewards).map(([name, value]) => `${name} ${number(value)}`);
  const branches = episode.turns.some(({ parent }) => parent != null);
  const context = (parent) => parent != null && (parent < 0 ? ": a new context" : `: continuing turn ${parent}`);
  const skipped = ({ place }, n) => place - (episode.turns[n - 1]?.place ?? -1) - 1;
  const turns = episode.turns.map((turn, n) => [
    skipped(turn, n) > 0 && el("div", { class: "omitted" }, `${counted(skipped(turn, n))} turns are left out`),
    branches && el("div", { class: turn.parent == null ? "turn note" : "turn note branch" }, `turn ${turn.place}`, context(turn.parent)),
    messages(turn.observation, "environment"),
    action(turn, limits, n === 0 && episode.hint),
  ]);
  const failed = Object.keys(episode.failures).length > 0;
  const lacking = rewards.length || failed ? "unscored" : "no reward"; // as on a demonstration
  const stop = episode.stop_reason.replaceAll("_", " ");
  const brokeOff = episode.error != null || episode.forfeited;
  const ending = brokeOff
    ? [stop, episode.truncated && "last turn cut off"]
    : [failed && "reward failed", episode.truncated ? "cut off" : stop];
  return el(
    "article",
    { class: "episode" },
    el(
      "div",
      { class: "verdict" },
      el("b", {}, episode.reward == null ? lacking : `reward ${number(episode.reward)}`),
      el("span", { class: episode.truncated || failed ? "bad" : "" }, ending.filter(Boolean).join(", ")),
    ),
    rewards.length > 1 && el("div", { class: "note" }, rewards.join(" · ")),
    failureNotes(episode),
    el("div", { class: "turns" }, opening(prompt), turns, messages(episode.final_observation, "environment")),
    Object.entries(episode.reasons).map(([name, reason]) => labelled("message", `${name} says`, folded(asText(reason)))),
  );
}
