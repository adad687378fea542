site_name: uqmed
use_directory_urls: false       # so that the pages open from disk
strict: true
hooks: [scripts/site_pages.py]
theme: {name: readthedocs, highlightjs: false}  # which would be fetched from another site
validation: {omitted_files: warn, absolute_links: warn, unrecognized_links: warn, anchors: warn}
nav:
  - uqmed: README.md
  - Start:
      - docs/first_run.md
      - docs/ideas.md
      - docs/report.md
      - docs/choosing.md
      - docs/glossary.md
  - Your own model:
      - docs/nnunet.md
      - docs/monai_bundle.md
      - docs/pytorch.md
      - docs/classification.md
      - docs/restoration.md
      - docs/comparing.md
  - In a hospital:
      - docs/service.md
      - docs/monitoring.md
      - docs/mlflow.md
      - docs/pipeline.md
      - docs/cohort.md
  - Reference:
      - docs/running.md
      - docs/data.md
      - docs/files.md
      - docs/commands.md
      - docs/settings.md
      - docs/python.md
      - docs/api.md
      - docs/gpus.md
      - CHANGELOG.md
  - Method and evidence:
      - docs/guarantees.md
      - docs/verdicts.md
      - docs/methods.md
      - docs/corruptions.md
      - docs/results.md
      - docs/papers.md
      - docs/speed.md
  - Model cards:
      - bundles/mri_t1_t2_bayescap/docs/README.md
      - bundles/lidc_nodule_vvl/docs/README.md
      - bundles/isic_lesion_vvl/docs/README.md
      - bundles/medmnist_vvl/docs/README.md
      - bundles/restoration_bayescap/docs/README.md
      - bundles/stored_predictions/docs/README.md
  - For developers:
      - docs/architecture.md
      - CONTRIBUTING.md
