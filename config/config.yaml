# The defaults. A preset (config/presets/) names the potentials, backbone and solver, and anything can be overridden:
#   snakemake --cores 8 --config dataset=DIRECTORY 'inference={beam_width: 20}'
# The schema is sg_retrieval/config/.

dataset: demo # a directory, a zip file, or the generated demo
test_dataset: null # evaluate on this, and only train on `dataset`
# For `modern`: more datasets, whose photos train every model and are never scored. An entry is a path, or
# {path: PATH, exhaustive: true} if every instance of each of its object names is annotated.
training_datasets: []
preset: classic # paper, classic or modern
run_name: null # the directory under results/runs/ that keeps the results; null derives it from the settings
seed: 0
query_set: null # your own queries, as JSON Lines, for results/query_set.csv
sweep: null # the variants of results/ablations.csv; null takes one from config/sweeps/
photos: null # a directory of your own photos, for results/index
pack: null # a trained model to evaluate, or `built-in`; also the model of results/index
scores: null # a score matrix to evaluate, as .npz or HDF5
pairwise_potential: null # a Python file with your own Ψ, for paper and classic
query_id: null # the photo whose query results/analysis/query.png draws

# Geodesic Object Proposals.
proposals:
  superpixels: 1000
  seeds: 130
  max_overlap: 0.6 # a box with a higher IoU than this with a better one is dropped
  max_boxes: 650

# The preset names the backbone, its model (a hub name or a directory) and photo_size.
# With `backbone: precomputed`, `model` is a directory of your own boxes and features.
features:
  device: auto # auto, cpu, cuda, cuda:N or mps
  precision: auto # the fastest for the device; or float32, bfloat16, float16, int8 (owlvit or ConvNeXt on a CPU)

# For the alexnet backbone. 0 steps leave the network as it is.
fine_tuning:
  steps: 10000
  foreground: 32 # windows per batch
  background: 96
  learning_rate: 0.001

# For the roi backbone: a small network moves the proposals onto objects, and keeps the best.
refinement:
  boxes: 150 # kept per photo; 0 leaves the proposals as they are
  max_overlap: 0.7

# The boxes that the SVMs learn from.
windows:
  whitening: 0.5 # 0 only standardizes each feature; 0.99, the maximum, removes nearly all correlation
  background_per_photo: 30

appearance:
  cost: 0.1
  balanced: true # a label's positives weigh as much in all as its sampled negatives
  attribute_negatives: objects # other objects, or all boxes
  mining_rounds: 0 # the hardest negatives are often objects that nobody annotated

relations:
  max_components: 6
  specific_threshold: 30 # the example count from which a triplet gets its own mixture
  covariance_floor: 0.002 # as a fraction of the variance of all relationships together
  outlier_weight: 0.3 # of one more, broad Gaussian

# Platt scaling, on the validation photos.
calibration:
  negative_ratio: 3
  negatives: hard # hard: other annotated objects or related pairs; random: any box or pair
  shrinkage: 10 # the weight of the pooled calibrator, as a number of a label's own positives
  pairs: candidates # for Ψ. candidates: the best boxes in the right photo against those in others; or annotated
  objectness_weight: 0.35 # the power of a refined box's objectness in Φ

# For `potentials: open`.
open_vocabulary:
  boxes: 96 # of the detector's, kept a photo
  classifiers: true # false leaves OWL-ViT's text match untrained
  mirror: true # also learn relationships from mirrored photos

# What each kind of evidence counts for beside an object's name, in queries of 2 objects and of 10 or more.
# 0 switches one off.
weights:
  short:
    attribute: 0.8
    relationship: 0.6
    missing_object: 8
    missing_attribute: 3
    missing_relationship: 1
    whole_photo: 0.4
    co_occurrence: 0
    clutter: 0.3
  long:
    attribute: 0.25
    relationship: 0.45
    missing_object: 6
    missing_attribute: 2.5
    missing_relationship: 1.2
    whole_photo: 1.1
    co_occurrence: 0
    clutter: 1.4
  learn: true # a structured SVM adjusts them on the validation photos
  cost: 3 # how far it may
  allow_missing: true # an object may go without a box, at a bounded cost
  max_overlap: 0.35 # the highest IoU between two objects of one name; 1 lets them share a box

# What is kept of each query.
queries:
  attributes: true
  relationships: true
  shuffle_predicates: false # a control: the same edges with the wrong words

# The preset names the solver: beam, max_product, exact or dual.
inference:
  beam_width: 5

evaluation:
  repeats: 10
  queries_per_repeat: 150
  small_gallery: 100
  solver_queries: 50 # for results/solvers.csv
  folds: 5 # for a dataset with no training split
  max_gallery: 5000 # more test photos are sampled, since scoring grows with the square
