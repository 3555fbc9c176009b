"""Package metadata. Each file in requirements/ is one extra."""

import re
from pathlib import Path

from setuptools import find_packages, setup

ROOT = Path(__file__).parent


def read_requirements(path: Path) -> list:
    lines = (line.strip() for line in path.read_text().splitlines())
    return [line for line in lines if line and not line.startswith('#')]


setup(
    name='mmadapt',
    version=re.findall(r"__version__ = '(.+)'", (ROOT / 'mmadapt/__init__.py').read_text())[0],
    description='Batch-size adaptation, OOM recovery and video caching for mmengine',
    long_description=(ROOT / 'README.md').read_text(encoding='utf-8'),
    long_description_content_type='text/markdown',
    license='Apache-2.0',
    python_requires='>=3.10',
    packages=find_packages(include=['mmadapt', 'mmadapt.*']),
    package_data={'mmadapt': ['py.typed', '.mim/tools/*', '_core/recipes.json.gz']},
    extras_require={
        path.stem: read_requirements(path) for path in sorted(ROOT.glob('requirements/*.txt'))
    },
    entry_points={'console_scripts': ['mmadapt = mmadapt._cli:main']},
)
