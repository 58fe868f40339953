"""In JupyterLab: what the live view says of allocations and lost workers, and which run and notebook a user gets."""

import json
import re
import uuid

import pytest
from browsers import command, jupyter, wait_for_the_new_kernel
from harness import need

pytestmark = pytest.mark.browser

WAITS = "A worker was killed; the pool will wait for ever"
PANEL = "jupyterapp.shell.currentWidget"


class Lab:
    """One server and one page for all these tests, each of which has its own notebooks."""

    def __init__(self, page, root):
        self.page, self.root = page, root

    def open(self, name):
        asked = {"path": name, "kernel": {"name": "capped"}}
        self.page.evaluate("asked => void jupyterapp.commands.execute('docmanager:open', asked)", asked)
        self.page.wait_for_function(f"name => {PANEL}?.context?.path === name", arg=name)
        wait_for_the_new_kernel(self.page)

    def new(self):
        creating = "jupyterapp.serviceManager.contents.newUntitled({type: 'notebook'}).then(file => file.path)"
        self.open(name := self.page.evaluate(creating))
        return name

    def rename(self, name):
        self.page.evaluate(f"name => {PANEL}.context.rename(name)", name)

    def close(self):
        """With its kernel, and without saving."""
        self.page.evaluate(f"{PANEL}.sessionContext.shutdown()")
        self.page.evaluate(f"{PANEL}.dispose()")

    def start(self, source):
        """Type a cell at the end and run it. Returns its output."""
        adding = f"""([id, source]) => {{
            {PANEL}.model.sharedModel.addCell({{cell_type: 'code', id, source}});
            return {PANEL}.content.activeCellIndex = {PANEL}.content.widgets.length - 1 }}"""
        self.page.evaluate(adding, [cell_id := str(uuid.uuid4()), source])
        self.page.evaluate(f"id => {{ {PANEL}.content.activeCell.node.dataset.test = id }}", cell_id)
        self.page.evaluate("void (window.running = jupyterapp.commands.execute('notebook:run-cell'))")
        return self.page.locator(f"[data-test='{cell_id}'] .jp-OutputArea")

    def finish(self):
        self.page.evaluate("running.then(() => 0)")

    def run(self, source):
        output = self.start(source)
        self.finish()
        return output


@pytest.fixture(scope="module")
def shared_lab(browser, tmp_path_factory):
    folder = tmp_path_factory.mktemp("lab")
    with (
        jupyter(folder, "jupyterlab", [""], 500) as address,
        browser.new_context(viewport={"width": 1200, "height": 4000}) as context,
    ):
        context.set_default_timeout(60_000)
        page = context.new_page()
        page.goto(address)
        wait_for_the_new_kernel(page)
        (lab := Lab(page, folder / "root")).close()
        yield lab


@pytest.fixture
def lab(shared_lab):
    yield shared_lab
    shared_lab.page.evaluate("jupyterapp.serviceManager.sessions.shutdownAll()")
    shared_lab.page.evaluate("[...jupyterapp.shell.widgets('main')].forEach(tab => tab.context && tab.dispose())")
    for notebook in shared_lab.root.glob("*.ipynb"):
        notebook.unlink()


def test_one_large_allocation_that_fits_gets_no_warning(lab):
    need("numpy")
    lab.new()
    lab.run("%load_ext nbguard\nimport time\nimport numpy as np")
    lab.page.evaluate(f"""window.shown = new Set(), new MutationObserver(() => shown.add({PANEL}.node.textContent))
        .observe({PANEL}.node, {{subtree: true, childList: true, characterData: true}})""")
    output = lab.run("""%%guard
table = np.empty((290, 1 << 17))
for row in table:
    row[:] = 1
    time.sleep(0.015)
time.sleep(0.3)""")

    output.get_by_text("Completed with memory to spare").wait_for()
    frames = lab.page.evaluate("[...shown]")
    assert len({use for frame in frames for use in re.findall(r"(\d+) MiB\s*of 500 MiB", frame)}) > 2
    assert not [frame for frame in frames if re.search("out of RAM|Warning", frame, re.IGNORECASE)]


@pytest.mark.oom
def test_a_pool_that_lost_a_worker_is_said_to_wait(lab):
    lab.new()
    lab.run("%load_ext nbguard\nimport multiprocessing\ndef expand(size):\n    return len(b'x' * size)")
    # No `with`: its terminate() can deadlock on the workers that the interrupt ends, guarded or not.
    cell = "pool = multiprocessing.get_context('fork').Pool(2)\npool.map(expand, [1, 900 << 20])"
    for magic in ("%%guard\n", ""):
        if not magic:
            lab.run("%guard on")
        output = lab.start(magic + cell)
        output.get_by_text(WAITS).wait_for()
        assert re.search("ran out of host RAM.*Interrupt the cell", output.inner_text())
        assert output.locator("img").count()

        command(lab.page, "notebook:interrupt-kernel")
        lab.finish()
        output.get_by_text(WAITS).wait_for(state="hidden")
        assert "ran out of host RAM" in output.inner_text()


KEEPS_VIEWS = """%%guard
import time
import numpy as np
key = "kQzXv8Lm2RtYw9BnPc4DfGhJ7sWeUa1Zox"
firsts = []
for step in range(130):
    hidden = np.full((512, 1024), step, "float64")
    firsts.append(hidden[0])
    time.sleep(0.01)
print("total", int(np.sum(firsts)))"""


@pytest.mark.oom
def test_the_renamed_notebook_gets_the_death_and_the_new_untitled_does_not(lab):
    need("numpy")
    assert lab.new() == "Untitled.ipynb"
    lab.rename("views.ipynb")
    lab.run("%load_ext nbguard")
    lab.start(KEEPS_VIEWS)
    lab.page.locator(".jp-Dialog", has_text="Kernel Restarting").get_by_role("button").last.click()
    wait_for_the_new_kernel(lab.page)
    lab.page.evaluate(f"{PANEL}.context.save()")
    lab.close()

    assert lab.new() == "Untitled.ipynb"
    loaded = lab.run("%load_ext nbguard\nprint('loaded')\n%guard fix")
    loaded.get_by_text("no run of this notebook has a fix").wait_for()
    assert "host RAM" not in loaded.inner_text()
    lab.close()

    lab.open("views.ipynb")  # with a new kernel
    lab.run("%load_ext nbguard").get_by_text("ran out of host RAM").first.wait_for()
    lab.run("%guard fix").get_by_text("Run the new cell below").first.wait_for()
    offered = json.loads(lab.page.evaluate(f"{PANEL}.model.toString()"))["cells"][-1]["source"]
    assert offered.split("\n")[:4] == KEEPS_VIEWS.split("\n")[:4]
    lab.run(offered).get_by_text("The run that died").wait_for()


def test_compare_takes_the_last_two_and_report_takes_a_listed_name(lab):
    lab.new()
    lab.run("%load_ext nbguard")
    lab.run("%%guard\npass")
    for mib in (200, 20):
        lab.run(f"%%guard --name try#2\nimport time\nblock = b'x' * ({mib} << 20)\ntime.sleep(0.3)\ndel block")
    for names in ("try#2 try#2", ""):
        output = lab.run(f"%guard compare {names}")
        output.get_by_text("The peak fell").wait_for()
        assert output.locator("img").count()

    rows = lab.run("%guard list").locator("tr")
    rows.first.wait_for()
    listed = [rows.nth(row).locator("td").all_inner_texts()[:2] for row in (1, 3)]
    assert [name for _, name in listed] == ["try#2", "cell 2"]
    for run_id, name in listed:
        lab.run(f"%guard report {name}").get_by_text(f"nbguard run {run_id}").wait_for()
