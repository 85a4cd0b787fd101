# The study's exact method: fine-tuned AlexNet on every warped box. It needs a GPU in practice.
potentials: study
features:
  backbone: alexnet
  model: torchvision # or a file of torchvision's weights, or `random` to try the workflow
  photo_size: 227
windows:
  whitening: 0
  background_per_photo: 100
appearance:
  cost: 0.3
  balanced: false
  attribute_negatives: all
  mining_rounds: 2
relations:
  covariance_floor: 0.05
  outlier_weight: 0
calibration:
  pairs: annotated
inference:
  solver: beam
