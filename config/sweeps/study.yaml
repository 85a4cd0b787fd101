# The study's claims. Each item overrides the run's settings, and lists inside it make a grid.
variants:
  - queries: {attributes: false, relationships: false}
  - queries: {relationships: false}
  - relations: {max_components: [1, 2, 4, 8, 12]}
  - relations: {specific_threshold: [10, 100000]}
  - calibration: {negative_ratio: [1, 10]}
  - calibration: {negatives: random}
  - calibration: {pairs: annotated}
  - inference: {beam_width: [1, 20]}
  - inference: {solver: exact}
