# The most accurate, with an open vocabulary: OWL-ViT's boxes and SigLIP's embedding of the whole photo.
potentials: open
features:
  backbone: owlvit
  model: google/owlvit-base-patch32
  whole_photo_model: google/siglip-base-patch16-224
  photo_size: 768
inference:
  solver: beam
  beam_width: 10
