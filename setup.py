from pathlib import Path

from setuptools import find_packages, setup

setup(
    name="torch-goldens",
    version="0.1.0",
    description="Golden-output regression tests for PyTorch models, with measured tolerances",
    long_description=(Path(__file__).parent / "README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    python_requires=">=3.10",
    packages=find_packages(include=["goldens", "goldens.*"]),
    package_data={"": ["py.typed", "*.txt", "*.css", "*.js", "*.mjs", "*.h"]},
    install_requires=["torch>=2.6", "numpy>=1.24", "h5py>=3.10", "tqdm>=4.60", "PyYAML>=6"],
    extras_require={
        "rl": ["gymnasium>=1.1"],
        "onnx": ["onnx", "onnxruntime", "onnxscript"],
        "webgpu": ["safetensors"],
        "test": ["gymnasium>=1.1", "onnx", "onnxruntime", "onnxscript", "safetensors", "transformers"],
        "lint": ["ruff==0.17.*", "mypy", "types-PyYAML", "types-tqdm"],
    },
    entry_points={"console_scripts": ["goldens = goldens.__main__:main"]},
)
