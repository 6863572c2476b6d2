# Real results on a laptop: the paper's heads on a frozen pretrained backbone.
# A key that you delete takes the preset's value. docs/reference.md explains each one.
preset: cpu
seed: 0
device: auto
gpu_slots: 1

# A folder, or an S3 prefix such as s3://bucket/inbox. Batches go in <inbox>/<task>/.
inbox: inbox
s3_endpoint: null
# The folders that hold photos, and the start of their URLs in labelling tasks.
photos:
  inbox: /data/local-files/?d=inbox/
  photos: /data/local-files/?d=photos/
  pascal3d: /data/local-files/?d=pascal3d/
  sun397: /data/local-files/?d=sun397/

tasks:
  viewpoint:
    data: PASCAL3D+ vehicles with crowd clicks
    architecture: heads
    folds: hashed
    features: {backbone: vit_small_patch14_dinov2.lvd142m, size: 182, mirror: true, keep_patches: true, quantize: true}
    closer_look: null
    model:
      width: 256
      dropout: 0.3
      training: {epochs: 60, batch_size: 128, learning_rate: 0.002, weight_decay: 0.05}
    study: {carelessness: 0}
    repeats: 1
    rejector:
      width: 64
      dropout: 0.1
      bins: 50
      seeds_per_question: 16
      training: {epochs: 10, batch_size: 512, learning_rate: 0.005, weight_decay: 0.01}
    belief:
      fine_tuning: 0.2
      locator:
        width: 64
        dropout: 0.1
        training: {epochs: 25, batch_size: 16, learning_rate: 0.005, weight_decay: 0.3, mixed_precision: true}
      pose:
        width: 256
        dropout: 0.3
        training: {epochs: 30, batch_size: 128, learning_rate: 0.002, weight_decay: 0.05, mixed_precision: true}
    tables: {targets: [0.5, 0.25, 0.1], relative: true}
    plan: {budget: 10%, target_mae: null, confidence: 0.9, certified: false, tries: 3}

  scene:
    data: Photos in SUN397's layout
    architecture: heads
    folds: hashed
    features: {backbone: vit_small_patch14_dinov2.lvd142m, size: 126, mirror: false, keep_patches: false, quantize: true}
    closer_look: 168
    model:
      dropout: 0.2
      classifier: {epochs: 20, batch_size: 256, learning_rate: 0.001, weight_decay: 3}
      plugin_width: 256
      plugin: {epochs: 5, batch_size: 256, learning_rate: 0.002, weight_decay: 0.01}
      cross_fits: 5
    study:
      count: 5
      width: 256
      dropout: 0.5
      training: {epochs: 15, batch_size: 256, learning_rate: 0.001, weight_decay: 1}
    repeats: 5
    rejector:
      width: 64
      dropout: 0.1
      bins: 1
      seeds_per_question: 3
      training: {epochs: 12, batch_size: 512, learning_rate: 0.005, weight_decay: 0.01}
    belief:
      count: 1
      width: 512
      dropout: 0.5
      training: {epochs: 15, batch_size: 256, learning_rate: 0.001, weight_decay: 1, mixed_precision: true}
    tables: {targets: [1, 2.5, 5], relative: false}
    plan: {budget: 10%, target_mae: null, confidence: 0.9, certified: false, tries: 3}
