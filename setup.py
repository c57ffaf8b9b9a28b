import runpy
from pathlib import Path

from setuptools import find_packages, setup

HERE = Path(__file__).parent

setup(
    name="torch-goldens",
    version=runpy.run_path(str(HERE / "goldens" / "__init__.py"))["__version__"],
    description="Golden-output regression tests for PyTorch models, with measured tolerances",
    long_description=(HERE / "README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    license="MIT",
    python_requires=">=3.10",
    packages=find_packages(include=["goldens", "goldens.*"]),
    py_modules=["pytest_goldens"],
    package_data={"": ["py.typed", "*.txt", "*.css", "*.js", "*.mjs", "*.h", "*.jinja", "*.html"]},
    install_requires=["torch>=2.6", "numpy>=1.24", "h5py>=3.10", "tqdm>=4.60", "PyYAML>=6", "Jinja2>=3"],
    extras_require={
        "rl": ["gymnasium>=1.1"],
        "onnx": ["onnx", "onnxruntime", "onnxscript"],
        "webgpu": ["safetensors"],
        "ports": ["safetensors"],
        "jax": ["jax", "safetensors", "transformers"],
        "test": [
            "gymnasium>=1.1",
            "onnx",
            "onnxruntime",
            "onnxscript",
            "safetensors",
            "transformers",
            "accelerate",
            "lightning",
            "pytest>=8",
            "pytest-xdist",
        ],
        "lint": ["ruff==0.17.*", "mypy", "pytest>=8", "types-PyYAML", "types-tqdm"],
    },
    entry_points={"console_scripts": ["goldens = goldens.__main__:main"], "pytest11": ["goldens = pytest_goldens"]},
)
