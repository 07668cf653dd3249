# micromamba create -f environment.yml && micromamba activate bn3dlab && bn3dlab run
#
# For a card, source CANN's set_env.sh and add the pair that matches your release (docs/npu.md) under `pip:`.
# Without CANN, torch_npu breaks `import torch`. For CANN 9.1.0:
#   - torch==2.12.0     # the CPU build; on x86-64 it comes from PyTorch's own index
#   - torch-npu==2.12.0
name: bn3dlab
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python>=3.10,<3.14
  - cxx-compiler
  - charset-normalizer>=3.3
  - click>=8.2
  - cloudpickle>=3
  - filelock>=3.13
  - ipykernel>=6.29
  - ipywidgets>=8.1
  - jinja2>=3.1
  - jupyterlab>=4.2
  - lazy-loader>=0.4
  - matplotlib-base>=3.8
  - ml_dtypes>=0.5
  - msgspec>=0.19
  - nbconvert>=7.16.5
  - numpy>=2.0
  - optuna>=4.5,<6
  - pandas>=2.2
  - papermill>=2.6
  - platformdirs>=4
  - psutil>=6
  - safetensors>=0.6
  - sqlalchemy>=2
  - tabulate>=0.9
  - threadpoolctl>=3.5
  - tomli>=2
  - tqdm>=4.66
  - pip
  - pip:
      - cmake>=3.21  # conda-forge's has no Python package, through which bn3dlab finds it
      - --editable .
