"""A real Jupyter server on loopback, and what a user does in its page."""

import json
import secrets
import subprocess
import sys
from contextlib import contextmanager, suppress

from harness import cap, environment, need, wait_for


def write_notebook(path, cells, kernel="capped"):
    blank = {"cell_type": "code", "metadata": {}, "outputs": [], "execution_count": None}
    notebook = {
        "cells": [{**blank, "id": f"cell{index}", "source": source} for index, source in enumerate(cells)],
        "metadata": {"kernelspec": {"name": kernel, "display_name": kernel}},
        "nbformat": 4,
        "nbformat_minor": 5,
    }
    path.write_text(json.dumps(notebook))


@contextmanager
def jupyter(folder, app, cells, cap_mb, base_url="/", runs="runs", pythons=None):
    """Serve a notebook on loopback, and yield its address. Only kernels are under the cap; `pythons` names more."""
    need(app)
    root, home = folder / "root", folder / "jupyter"
    root.mkdir()
    home.mkdir()
    write_notebook(root / "train.ipynb", cells)
    offline = {
        "expose_app_in_browser": True,
        "news_url": None,
        "check_for_updates_class": "jupyterlab.NeverCheckForUpdate",
        "extension_manager": "readonly",
    }
    token = secrets.token_hex()
    config = {
        "ServerApp": {"ip": "127.0.0.1", "port": 0, "allow_root": True, "base_url": base_url, "root_dir": str(root)},
        "IdentityProvider": {"token": token},
        "LabApp": offline,
        "JupyterNotebookApp": {"expose_app_in_browser": True},
    }
    (home / "jupyter_server_config.json").write_text(json.dumps(config))
    places = {f"JUPYTER_{name}_DIR": str(home) for name in ("CONFIG", "DATA", "RUNTIME")}
    env = environment(folder, {**places, "NBGUARD_DIR": str(root / runs)})
    with cap(cap_mb) as prefix, open(folder / "server.log", "w") as log:
        for name, python in {"capped": sys.executable, **(pythons or {})}.items():
            argv = [*prefix, python, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
            spec = home / "kernels" / name / "kernel.json"
            spec.parent.mkdir(parents=True)
            spec.write_text(json.dumps({"argv": argv, "display_name": name, "language": "python"}))
        server = subprocess.Popen([sys.executable, "-m", app, "--no-browser"], env=env, stdout=log, stderr=log)

        def address():
            assert server.poll() is None, (folder / "server.log").read_text()
            with suppress(OSError, ValueError):
                return json.loads((home / f"jpserver-{server.pid}.json").read_text())["url"]

        try:
            yield f"{wait_for(address)}{'lab/tree' if app == 'jupyterlab' else 'notebooks'}/train.ipynb?token={token}"
        finally:
            server.terminate()
            # Stopped during a request, the server can shut its kernels down and then wait for ever for a thread.
            with suppress(subprocess.TimeoutExpired):
                server.wait(20)
            server.kill()
            server.wait()


def wait_until_idle(page, **options):
    idle = "window.jupyterapp?.shell.currentWidget?.sessionContext?.kernelDisplayStatus === 'idle'"
    page.wait_for_function(idle, **options)


def wait_for_the_new_kernel(page):
    """JupyterLab at times never hears from a kernel that has just started. A user would restart it."""
    from playwright.sync_api import TimeoutError

    try:
        wait_until_idle(page, timeout=15_000)
    except TimeoutError:
        page.evaluate("void jupyterapp.shell.currentWidget.sessionContext.restartKernel()")
        wait_until_idle(page)


def command(page, name):
    page.evaluate("name => void jupyterapp.commands.execute(name)", name)


def output_of(page, index):
    return page.locator(".jp-Notebook:visible .jp-CodeCell").nth(index).locator(".jp-OutputArea")


def save(page):
    page.evaluate("jupyterapp.shell.currentWidget.context.save()")


def dismiss_restart(page):
    page.locator(".jp-Dialog", has_text="Kernel Restarting").get_by_role("button").last.click()


def save_and_reload(page):
    save(page)
    page.reload()
    wait_until_idle(page)


def is_drawn(image):
    """A frame that is replaced meanwhile has no size, so the next one is asked."""
    drawn = "image => image.decode().then(() => image.isConnected && [image.clientWidth > 50, image.clientHeight > 10])"
    return all(wait_for(lambda: image.evaluate(drawn)))


def sources(page):
    return page.evaluate("jupyterapp.shell.currentWidget.model.sharedModel.cells.map(cell => cell.getSource())")


def run_cell(page, index):
    """Run one cell to its end, and return its output."""
    page.evaluate("index => { jupyterapp.shell.currentWidget.content.activeCellIndex = index }", index)
    page.evaluate("jupyterapp.commands.execute('notebook:run-cell')")
    return output_of(page, index)


def add_cell(page, source):
    """At the end. Returns its index."""
    add = "source => void jupyterapp.shell.currentWidget.model.sharedModel.addCell({cell_type: 'code', source})"
    page.evaluate(add, source)
    return len(sources(page)) - 1
