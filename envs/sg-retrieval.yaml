# For `snakemake --sdm conda`. A test keeps the list in step with pyproject.toml.
# Jobs import sg_retrieval itself from the workflow's directory.
channels:
  - conda-forge
dependencies:
  - python=3.14
  - pip
  - pip:
      - fastapi>=0.170.12
      - filelock>=4.7
      - h5py>=3.16
      - huggingface-hub>=2.9
      - jaxtyping>=0.3.11
      - matplotlib>=3.11.2
      - numba>=0.68.1
      - numpy>=2.5.5
      - opencv-python-headless>=5.1
      - pandas>=3.1.2
      - pillow>=13.1
      - pillow-heif>=1.10
      - platformdirs>=4.16
      - pydantic>=2.14.4
      - pyyaml>=6.0.5
      - safetensors>=0.8
      - scikit-learn>=1.10
      - scipy>=1.18.1
      - snakemake>=9.27.2
      - starlette>=1.11.2
      - threadpoolctl>=3.8
      - timm>=1.1
      - tokenizers>=0.23.3
      - torch>=2.16
      - torchvision>=0.29.2
      - tqdm>=4.70.2
      - transformers>=5.27.1
      - typer>=0.37.1
      - uvicorn>=0.59
