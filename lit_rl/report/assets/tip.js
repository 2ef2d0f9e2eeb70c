// The one tooltip. It follows a mouse, and stays after a tap until the next one.

const tip = document.getElementById("tip");
const cursor = el("div", { class: "cursor" }); // marks the step that a chart's tooltip is about

/** The listeners for an element that has something to say about the place that is pointed at. */
const pointing = (listener) => ({ pointerdown: listener, pointermove: listener });

/** Below `anchor` if there is room, so that neither the tooltip nor a finger covers what is being read. */
function showTip(event, anchor, rows) {
  show(tip, rows.map((row) => el("div", {}, row)));
  tip.hidden = false;
  const { top, bottom } = anchor.getBoundingClientRect();
  const { clientWidth, clientHeight } = document.documentElement;
  const [width, height] = [tip.offsetWidth, tip.offsetHeight];
  const x = clamp(event.clientX - width / 2, 4, clientWidth - width - 4);
  const y = bottom + height + 8 <= clientHeight ? bottom + 4 : Math.max(4, top - height - 4);
  tip.style.translate = `${x}px ${y}px`;
}

function hideTip() {
  tip.hidden = true;
  cursor.remove();
}

// These capture, so they come before the listener that shows it again.
for (const type of ["pointerdown", "pointermove", "pointercancel", "scroll"]) document.addEventListener(type, hideTip, true);
