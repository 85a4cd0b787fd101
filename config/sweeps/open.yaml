# What each part of the modern preset adds. Each item overrides the run's settings.
variants:
  - weights:
      short: {relationship: 0, missing_relationship: 0}
      long: {relationship: 0, missing_relationship: 0}
  - queries: {shuffle_predicates: true}
  - weights: {short: {whole_photo: 0}, long: {whole_photo: 0}}
  - weights: {short: {clutter: 0}, long: {clutter: 0}}
  - weights: {short: {co_occurrence: 0.5}, long: {co_occurrence: 0.5}}
  - weights: {short: {attribute: 0, missing_attribute: 0}, long: {attribute: 0, missing_attribute: 0}}
  - weights: {max_overlap: 1}
  - weights: {allow_missing: false}
  - weights: {learn: false}
  - open_vocabulary: {classifiers: false}
  - open_vocabulary: {mirror: false}
