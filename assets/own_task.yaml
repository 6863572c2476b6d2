# The defaults for a task of the user's own. `data` and `folder` default to the task's name.
samples: 64
repeats: 1
rejector:
  width: 64
  dropout: 0.1
  bins: 20
  seeds_per_question: 32
  training: {epochs: 10, batch_size: 512, learning_rate: 0.005, weight_decay: 0.01}
belief:
  width: 64
  dropout: 0.1
  training: {epochs: 15, batch_size: 16, learning_rate: 0.005, weight_decay: 0.01}
tables: {targets: [0.5, 0.25, 0.1], relative: true}
plan: {budget: 10%, target_mae: null, confidence: 0.9, certified: false, tries: 3}
