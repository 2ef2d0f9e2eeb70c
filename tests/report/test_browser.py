"""The report in headless Chromium."""

import html
import json
import os
import re
import shutil
import subprocess

import pytest

from lit_rl.report import write_report
from tests.report.folders import MARKUP, make_run

CHROMIUM = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
FLAGS = ["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"]
FLAGS += ["--disable-component-update", "--disable-sync", "--allow-file-access-from-files", "--window-size=1400,900"]
if hasattr(os, "geteuid") and os.geteuid() == 0:
    FLAGS.append("--no-sandbox")  # Chromium won't start as root without it

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not CHROMIUM, reason="needs Chromium on PATH")]

# The report allows no script but its own, so the test's runs in a page that frames it.
FRAME = """<!doctype html><meta charset="utf-8"><pre id="result"></pre><script>
function inspect(page) {
  const all = (selector) => [...page.querySelectorAll(selector)];
  const texts = (selector) => all(selector).map((node) => node.textContent);
  document.getElementById("result").textContent = JSON.stringify((() => { SCRIPT })());
}
</script><iframe src="report.html" width="1300" height="900" onload="inspect(this.contentDocument)"></iframe>"""


def browse(runs, folder, script):
    """What `script` returns when run on the report."""
    write_report(runs, folder / "report.html")
    (folder / "frame.html").write_text(FRAME.replace("SCRIPT", script))
    command = [CHROMIUM, *FLAGS, f"--user-data-dir={folder / 'profile'}", "--enable-logging=stderr", "--dump-dom"]
    done = subprocess.run([*command, (folder / "frame.html").as_uri()], capture_output=True, text=True, timeout=120)
    assert [line for line in done.stderr.splitlines() if ":CONSOLE" in line] == []
    return json.loads(html.unescape(re.search(r'<pre id="result">(.*?)</pre>', done.stdout, re.S).group(1)))


def test_two_runs_are_drawn_and_their_text_stays_text(tmp_path):
    runs = [make_run(tmp_path / "a<i>", steps=30), make_run(tmp_path / "b", steps=1, lr=0.5)]
    script = """
        const paints = () => all(".pane:first-child .action .token:first-child").map((node) => node.style.background);
        const lines = (node) => node.querySelectorAll("polyline.line").length;
        const found = {
          title: page.title,
          strays: all("img, b b, h1 i").length + all("script").length - 2,
          curves: all("#curves figure").map((node) => [node.firstChild.textContent, lines(node)]),
          prompts: texts(".prompt"),
          action: texts(".action")[0],
          read: texts(".pane:first-child .reading"),
          marked: texts(".pane:first-child .episode:nth-child(2) .above"),
          findings: texts(".finding"),
          time: texts("#time figcaption span")[0],
          differing: texts("#settings details[open] td"),
          steps: all(".pane select").map((node) => node.value),
          disabled: texts("button:disabled"),
          entropy: paints(),
        };
        all("button").at(-1).click();
        found.advantage = paints();
        const plot = all(".plot")[0];
        plot.dispatchEvent(new PointerEvent("pointermove", { clientX: plot.getBoundingClientRect().right }));
        found.readout = texts(".readout div")[0];
        const picker = all("select[aria-label=Run]")[0];
        picker.selectedIndex = 1;
        picker.dispatchEvent(new Event("change"));
        found.otherSteps = all(".pane select").map((node) => node.value);
        return found;
    """
    found = browse(runs, tmp_path, script)
    assert (found["title"], found["strays"]) == ("a<i>, b · lit_rl", 0)
    assert found["curves"] == [["Reward", 2], ["Entropy", 2], ["KL from the reference", 2]]
    assert found["prompts"] == ["prompt" + MARKUP] * 2
    assert found["action"] == MARKUP + "turn reward 0.25"
    assert found["read"] == ["answer" + MARKUP, 'call<b> {"x":1}', "invalid callit is empty"]
    assert found["marked"] == ["o"]
    assert [finding[:20] for finding in found["findings"]] == ["Step 3, logprob_gap."]
    assert found["time"] == "sampling 3 s (75%)"
    assert found["differing"] == ["model.lr", "1.0e-05", "0.5"]
    assert (found["steps"], found["otherSteps"]) == (["step 1", "step 30"], ["step 1"])
    assert found["disabled"] == ["KL"]
    assert ["heat" in paint for paint in found["entropy"]] == [True] * 3
    assert ["positive" in paint for paint in found["advantage"]] == [True, True, False]
    assert found["readout"] == "7.5 a<i> train/reward, step 30"


def test_a_run_that_has_only_begun(tmp_path):
    (tmp_path / "config.yaml").write_text("trainer: {max_steps: 5}")
    figures, notes = browse([tmp_path], tmp_path, 'return [texts(".figure b"), texts("p.note")];')
    assert figures[1:] == ["0 of 5", "not watched"]
    assert notes[0] == "No metrics have been logged."
