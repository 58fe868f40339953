"""The view survives what people do in a notebook. One JupyterLab and one page serve all of these."""

import itertools
import json
import os
import re
import subprocess
import sys

import pytest
from browsers import (
    command,
    dismiss_restart,
    is_drawn,
    jupyter,
    output_of,
    run_cell,
    save,
    wait_for_the_new_kernel,
    wait_until_idle,
    write_notebook,
)
from harness import need, unavailable, wait_for

pytestmark = pytest.mark.browser

COLAB_PYTHON = os.environ.get("NBGUARD_COLAB_PYTHON")
HEADLINE, WARNING, CALM = "ran out of host RAM", re.compile("close to the limit|Warning: "), "host RAM"
# A cell waits at each gate until the test opens it, so that every stage lasts until it has been seen.
PRELUDE = """%load_ext nbguard
import itertools, os, time
from IPython.display import clear_output, display
from nbguard.guard import watch
watch.CALM_CPU_SHARE = 0.1  # or a new frame can take ten seconds
def until(gate, pause=0.05):
    for step in itertools.count():
        if os.path.exists(gate):
            return os.remove(gate)
        yield step
        time.sleep(pause)
def wait(gate):
    for _ in until(gate): pass
def fill(share):
    from nbguard import load
    run = load()
    return b"x" * int(run.limit_bytes * share - run.lead.points[-1].used_bytes)"""
DIE = 'too_much = b"x" * (900 << 20)'
_numbers = itertools.count()


class Lab:
    def __init__(self, page, root):
        self.page, self.root = page, root

    def open(self, *cells, kernel="capped"):
        """A new notebook in a new kernel, with the prelude run as its cell 0."""
        self.path = self.root / f"notebook{next(_numbers)}.ipynb"
        write_notebook(self.path, [PRELUDE, *cells], kernel)
        self.page.evaluate(
            "async path => void await jupyterapp.commands.execute('docmanager:open', {path})", self.path.name
        )
        self.wait_for_notebook()
        wait_for_the_new_kernel(self.page)
        run_cell(self.page, 0)

    def wait_for_notebook(self):
        current = "name => window.jupyterapp?.shell.currentWidget?.context?.path === name"
        self.page.wait_for_function(current, arg=self.path.name)

    def start(self, index):
        self.page.evaluate("index => { jupyterapp.shell.currentWidget.content.activeCellIndex = index }", index)
        command(self.page, "notebook:run-cell")
        return output_of(self.page, index)

    def let(self, gate):
        (self.root / gate).touch()

    def outputs(self, index):
        """As they would be saved."""
        return self.page.evaluate(
            "index => jupyterapp.shell.currentWidget.model.cells.get(index).toJSON().outputs", index
        )

    def reload(self):
        self.page.reload()
        self.wait_for_notebook()

    def close(self):
        self.page.evaluate("""async () => {
            for (const button of document.querySelectorAll('.jp-Dialog .jp-mod-accept')) button.click();
            await jupyterapp.serviceManager.sessions.shutdownAll();
            for (const widget of [...jupyterapp.shell.widgets('main')]) widget.dispose();
        }""")


@pytest.fixture(scope="module")
def address(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lab")
    pythons = {"colab": COLAB_PYTHON} if COLAB_PYTHON else {}
    with jupyter(folder, "jupyterlab", [], 500, pythons=pythons) as address:
        yield address.replace("/tree/train.ipynb", ""), folder / "root"


def visit(context, address):
    context.set_default_timeout(60_000)
    page = context.new_page()
    page.on("dialog", lambda dialog: dialog.accept())  # leaving with unsaved changes
    page.goto(address)
    page.wait_for_function("window.jupyterapp")
    page.evaluate("async () => void await jupyterapp.restored")
    return page


@pytest.fixture(scope="module")
def shared_page(browser, address):
    with browser.new_context(viewport={"width": 1200, "height": 1600}) as context:
        yield visit(context, address[0])


@pytest.fixture
def lab(shared_page, address):
    errors = []
    shared_page.on("pageerror", note := lambda error: errors.append(error))
    lab = Lab(shared_page, address[1])
    yield lab
    lab.close()
    shared_page.remove_listener("pageerror", note)
    assert not [error for error in errors if "/static/" not in (error.stack or "/static/")]


def card(output, text=CALM):
    return output.locator(".nbguard:visible", has_text=text).first


def wait_for_a_new_chart(output):
    chart = output.locator(".nbguard img:visible").last
    before = chart.get_attribute("src")
    wait_for(lambda: chart.get_attribute("src") != before)


def kinds(outputs):
    return ["ours" if "nbguard" in json.dumps(output) else "".join(output.get("text", "?")) for output in outputs]


# How many cards each of the browser's paints had, while the cell cleared itself eight times.
CARDS_PAINTED = """area => new Promise(resolve => {
    const counts = new Set(), steps = new Set(), deadline = performance.now() + 60000;
    const look = () => {
        counts.add(area.querySelectorAll(".nbguard").length);
        steps.add(area.innerText.match(/step \\d+/)?.[0]);
        steps.size > 8 || performance.now() > deadline ? resolve([...counts]) : requestAnimationFrame(look);
    };
    requestAnimationFrame(look);
})"""


def test_the_chart_the_warning_and_the_report_outlast_clearing(lab):
    lab.open(
        """%%guard
def loop(gate, wait, clears):
    for step in until(gate, 0.06):
        for _ in range(clears): clear_output(wait=wait)
        print(gate, "step", step, flush=True)
print("old plot")
clear_output(wait=True)
wait("plotted")
loop("waits", True, 1)
loop("at-once", False, 1)
loop("often", True, 5)
kept = fill(0.88)
loop("warned", True, 5)
clear_output(wait=True)
print("done")"""
    )
    output = lab.start(1)
    output.get_by_text("old plot").wait_for()
    wait_for_a_new_chart(output)
    assert kinds(lab.outputs(1)) == ["ours", "old plot\n"]  # it stays until the cell has something to replace it

    for gate, following in [("plotted", "waits"), ("waits", "at-once"), ("at-once", "often")]:
        lab.let(gate)
        output.get_by_text(f"{following} step").wait_for()
        assert output.evaluate(CARDS_PAINTED) == [1]
        wait_for_a_new_chart(output)
        assert output.inner_text().count(" step ") <= 1

    wait_for(lambda: "ours" not in kinds(lab.outputs(1)))  # the page holds it, and the kernel has stopped resending it
    lab.let("often")
    card(output, WARNING).wait_for()
    assert output.evaluate(CARDS_PAINTED) == [1]
    lab.let("warned")
    wait_until_idle(lab.page)
    wait_for(lambda: sorted(kinds(lab.outputs(1))) == ["done\n", "ours"])
    card(output, "Completed").wait_for()
    assert output.locator(".nbguard").count() == 1
    assert is_drawn(output.locator("img"))


def test_output_widgets_and_capture_keep_their_own_clearing(lab):
    lab.open(
        """%%guard
import ipywidgets
box = ipywidgets.Output()
clear_output()
display(box)
with box:
    for step in until("go"):
        clear_output(wait=True)
        print("step", step, flush=True)
    clear_output()
    print("inside")
print("outside")""",
        "%%guard\n%%capture caught\nprint('hidden'); clear_output()",
        "%guard on",
        "display(box)\nwith box:\n    kept = fill(0.88)\n    wait('go')\n    print('still inside')\ndel kept",
    )
    output = lab.start(1)
    box = output.locator(".widget-output")
    box.get_by_text("step").wait_for()
    wait_for_a_new_chart(output)
    lab.let("go")
    card(output, "Completed").wait_for()
    assert box.inner_text().strip() == "inside"
    assert kinds(lab.outputs(1)) == ["ours", "?", "outside\n"]

    card(run_cell(lab.page, 2), "Completed").wait_for()
    assert kinds(lab.outputs(2)) == ["ours"]

    run_cell(lab.page, 3)
    output = lab.start(4)
    card(output, WARNING).wait_for()
    lab.let("go")
    output.locator(".widget-output").get_by_text("still inside").wait_for()
    assert not lab.page.locator(".widget-output .nbguard").count()


@pytest.mark.oom
def test_a_death_right_after_a_clear_is_shown_saved_and_exported(lab):
    need("nbconvert")
    lab.open(f"%%guard\nfor _ in range(40): clear_output()\n{DIE}", "pass")
    output = lab.start(1)
    dismiss_restart(lab.page)
    assert "too_much = " in card(output, HEADLINE).inner_text()
    assert output.locator(".nbguard").count() == 1

    wait_for_the_new_kernel(lab.page)
    for _ in range(2):
        run_cell(lab.page, 0)
        assert kinds(lab.outputs(0)).count("ours") >= 1
        assert json.dumps(lab.outputs(0)).count('"text/html"') == 1
    lab.page.evaluate("jupyterapp.shell.currentWidget.model.sharedModel.cells[1].setSource('%%guard\\npass')")
    lab.page.evaluate("jupyterapp.commands.execute('notebook:run-all-cells')")
    assert HEADLINE not in output.inner_text()
    save(lab.page)
    export = [sys.executable, "-m", "nbconvert", "--to", "html", "--stdout", lab.path]
    assert HEADLINE in subprocess.run(export, capture_output=True, text=True, check=True).stdout

    assert HEADLINE not in run_cell(lab.page, 0).inner_text()  # a later run has made it history


@pytest.mark.oom
def test_under_guard_on_calm_cells_stay_as_they_are_and_a_sudden_death_shows_in_its_cell(lab):
    lab.open(
        "hooks = get_ipython().events.callbacks['pre_run_cell']\n"
        "hooks.insert(0, lambda info: 'loud' in info.raw_cell[:9] and display(1))",
        "%guard on",
        "x = 1",
        "print('calm')",
        "'loud';",
        f"print('loading')\nwait('die')\n{DIE}",
        "x = 2",
    )
    command(lab.page, "notebook:run-all-cells")
    output = output_of(lab.page, 6)
    output.get_by_text("loading").wait_for()
    lab.let("die")
    dismiss_restart(lab.page)
    assert "too_much = " in card(output, HEADLINE).inner_text()
    assert output.inner_text().startswith("loading")
    assert [kinds(lab.outputs(index)) for index in range(2, 8)] == [[], [], ["calm\n"], ["?"], ["loading\n"], []]
    assert lab.page.locator(".nbguard").count() == 1

    wait_for_the_new_kernel(lab.page)
    lab.page.evaluate("jupyterapp.shell.currentWidget.model.sharedModel.cells[6].setSource('pass')")
    assert run_cell(lab.page, 6).inner_text() == ""


@pytest.mark.oom
def test_with_only_the_extension_loaded_a_warning_becomes_the_verdict(lab):
    lab.open("print('calm')", f"kept = b'x' * (375 << 20)\nwait('die')\n{DIE}")
    calm = run_cell(lab.page, 1)
    assert wait_for(calm.inner_text).strip() == "calm"
    output = lab.start(2)
    card(output, WARNING).wait_for()
    lab.let("die")
    dismiss_restart(lab.page)
    assert "The cell was not guarded" in card(output, HEADLINE).inner_text()


@pytest.mark.parametrize("view", ["html", "widget"])
def test_the_view_goes_on_after_a_reload(lab, view):
    lab.open(f"%%guard --view {view}\nwait('grow')\nkept = fill(0.88)\nwait('end')")
    output = lab.start(1)
    card(output).wait_for()
    save(lab.page)
    wait_for_a_new_chart(output)  # so there is more that was not saved
    lab.reload()

    card(output).wait_for()
    lab.let("grow")
    card(output, WARNING).wait_for()
    lab.let("end")
    card(output, "Completed").wait_for()
    assert output.locator(".nbguard:visible").count() == 1
    assert not [words for words in ("widget", "Out of date", "As of") if words in output.inner_text()]


def test_a_reload_that_loses_the_unsaved_output_leaves_nothing_stale(lab):
    lab.open("%%guard\nwait('end')", "%guard report")
    card(lab.start(1)).wait_for()
    lab.reload()
    lab.let("end")
    lab.page.wait_for_function("jupyterapp.shell.currentWidget.sessionContext.session?.kernel")

    card(run_cell(lab.page, 2), "Completed").wait_for()
    assert output_of(lab.page, 1).inner_text() == ""


def test_an_untrusted_frame_has_a_chart_and_says_when_it_was_drawn(lab):
    lab.open("%%guard\nwait('end')")
    card(lab.start(1)).wait_for()
    save(lab.page)
    sent = json.loads(lab.path.read_text())
    sent["metadata"]["title"] = "sent by someone else"
    lab.path = lab.path.with_suffix(".sent.ipynb")
    lab.path.write_text(json.dumps(sent))
    lab.close()
    lab.page.evaluate("path => void jupyterapp.commands.execute('docmanager:open', {path})", lab.path.name)

    output = output_of(lab.page, 1)
    assert is_drawn(card(output, "As of ").locator("img"))
    assert not output.locator("script").count()


def test_a_restart_leaves_the_lasting_chart(lab):
    lab.open("%%guard --view widget\nwhile True:\n    try: wait('never')\n    except KeyboardInterrupt: pass")
    output = lab.start(1)
    output.locator(".widget-html img").wait_for()
    lab.page.evaluate("jupyterapp.shell.currentWidget.sessionContext.restartKernel()")

    assert is_drawn(card(output, "Interrupted").locator("img"))
    assert output.locator(".nbguard:visible").count() == 1
    assert "As of" not in output.inner_text()


def shows_a_moving_chart_in_any_view(lab, kernel):
    lab.open("%%guard\nwait('go')", "%%guard --view widget\nwait('go')", kernel=kernel)
    for index in (1, 2):
        output = lab.start(index)
        assert is_drawn(card(output).locator("img"))
        wait_for_a_new_chart(output)
        assert not output.locator(".widget-html").count()
        assert output.locator(".nbguard:visible").count() == 1
        assert "error" not in output.inner_text().lower()
        lab.let("go")
        card(output, "Completed").wait_for()


def test_ipywidgets_7_in_jupyterlab_4(lab):
    if not COLAB_PYTHON:
        unavailable("NBGUARD_COLAB_PYTHON does not name a Python with ipywidgets 7")
    shows_a_moving_chart_in_any_view(lab, "colab")


def test_a_page_that_was_loaded_before_ipywidgets_was_installed(browser, address):
    with browser.new_context() as context:
        context.route("**/extensions/@jupyter-widgets/**", lambda route: route.abort())
        lab = Lab(visit(context, address[0].replace("/lab?", "/lab/workspaces/bare?")), address[1])
        try:
            shows_a_moving_chart_in_any_view(lab, "capped")
        finally:
            lab.close()


# Whatever sticks out of the cell or has to be scrolled, but for code, whose lines are kept whole.
STICKING_OUT = """area => [...area.querySelectorAll(".nbguard, .nbguard *")].filter(element =>
    element.checkVisibility() && !element.closest("pre, [style*='min-width:100%']") &&
    element.getBoundingClientRect().right > area.getBoundingClientRect().right
).map(element => element.outerHTML.slice(0, 200))"""


def test_folds_stay_as_the_user_left_them_and_everything_fits_a_narrow_window(lab):
    need("numpy")
    lab.open(
        "%%guard --view widget --name 'a first try'\nwait('go')",
        """%%guard
import numpy as np
wait("leak")
firsts = []
while len(firsts) < 40:
    hidden = np.ones((1024, 1024))
    firsts.append(hidden[0])
    time.sleep(0.02)
kept = fill(0.88)
wait("go")""",
        "%guard fix",
        "%guard list",
        "%guard top",
        "%guard compare 'a first try' 'a first try'",
    )
    page = lab.page
    page.set_viewport_size({"width": 460, "height": 1600})
    try:
        if page.evaluate("!jupyterapp.shell.leftCollapsed"):
            command(page, "application:toggle-left-area")
        output = lab.start(1)
        output.locator(".widget-html img").wait_for()
        assert output.evaluate(STICKING_OUT) == []
        lab.let("go")

        output = lab.start(2)
        card(output).wait_for()
        assert output.evaluate(STICKING_OUT) == []
        lab.let("leak")
        table = output.locator("details", has_text="Private and shared")
        wait_for(lambda: table.evaluate("fold => fold.isConnected && (fold.firstChild.click(), fold.open)"))
        for _ in range(2):
            wait_for_a_new_chart(output)
            assert table.locator("table").is_visible()
        assert output.evaluate(STICKING_OUT) == []
        lab.let("go")
        card(output, "Completed").wait_for()
        assert table.locator("table").is_visible()
        assert output.evaluate(STICKING_OUT) == []

        for index in (6, 5, 4, 3):
            output = run_cell(page, index)
            card(output, "").wait_for()
            assert output.evaluate(STICKING_OUT) == []
    finally:
        page.set_viewport_size({"width": 1200, "height": 1600})
