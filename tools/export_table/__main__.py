"""python -m tools.export_table ../shared/conformance/cases"""

from __future__ import annotations

import argparse
from pathlib import Path

from tools import export_table
from tools.export_table import table
from tools.export_table.running import problems_of, read_cases


def main() -> None:
    parser = argparse.ArgumentParser("python -m tools.export_table", description=export_table.__doc__)
    parser.add_argument("cases", type=Path, help="the folder with GROUP/NAME.json and .npz")
    folder = parser.parse_args().cases.resolve()
    if not (cases := read_cases(folder)):
        parser.error(f"{folder} holds no cases")
    problems = {}
    for form in table.TITLES:
        problems[form] = problems_of(form, cases, folder)
        print(f"{form}: {len(cases) - len(problems[form])} of {len(cases)} cases give their stored results", flush=True)
    table.write(table.table(cases, problems))


if __name__ == "__main__":
    main()
