# From the checkout: micromamba create -f environment.yml && micromamba run -n gpulab gpulab lab .
# The libraries come through pip: conda-forge's DGL and Transformer Engine need different versions of torch.
name: gpulab
channels:
  - conda-forge
dependencies:
  - python=3.11
  - pip
  - pip:
      - -c constraints.txt
      - -e .[test]
