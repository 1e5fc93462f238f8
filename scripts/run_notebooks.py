"""Execute the notebooks, and with --save store their new outputs."""

import argparse
from pathlib import Path

import nbformat
from nbclient import NotebookClient

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--save", action="store_true")
args = parser.parse_args()

for path in sorted(Path(__file__).parents[1].glob("notebooks/*.ipynb")):
    notebook = nbformat.read(path, as_version=4)
    NotebookClient(notebook, timeout=600, record_timing=False).execute()
    if args.save:
        nbformat.write(notebook, path)
    print("ran", path.name)
