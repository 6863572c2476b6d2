# The paper's own models, trained end to end by the authors' recipes. It needs a GPU.
# The frozen backbone serves the counterfactual method's belief alone.
# A key that you delete takes the preset's value. docs/reference.md explains each one.
preset: paper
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
    architecture: published
    folds: published
    features: {backbone: vit_small_patch14_dinov2.lvd142m, size: 182, mirror: true, keep_patches: true}
    closer_look: null
    model:
      checkpoint: false
      pretrained: true
      width: 4096
      training:
        epochs: 100
        batch_size: 128
        learning_rate: 0.0001
        optimizer: adam
        weight_decay: 0
        schedule: cosine
        mixed_precision: true
    study: {carelessness: 0}
    repeats: 1
    rejector:
      training:
        epochs: 1000
        batch_size: 512
        learning_rate: 0.0001
        optimizer: adam
        weight_decay: 0
        schedule: constant
        patience: 100
        mixed_precision: true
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
    architecture: published
    folds: published
    features: {backbone: vit_small_patch14_dinov2.lvd142m, size: 126, mirror: false, keep_patches: false}
    closer_look: 168
    model:
      checkpoint: false
      pretrained: true
      width: 4096
      plugins: [linear3]
      classifier:
        epochs: 15
        batch_size: 64
        learning_rate: 0.0001
        optimizer: adam
        weight_decay: 0.0005
        schedule: step
        mixed_precision: true
      plugin:
        epochs: 15
        batch_size: 64
        learning_rate: 0.001
        optimizer: adam
        weight_decay: 0.0005
        schedule: step
        mixed_precision: true
    study:
      count: 5
      network: resnet18.tv_in1k
      pretrained: true
      training:
        epochs: 20
        batch_size: 64
        learning_rate: 0.0001
        optimizer: adam
        weight_decay: 0
        schedule: constant
        mixed_precision: true
    repeats: 5
    rejector:
      network: resnet18.tv_in1k
      pretrained: true
      training:
        epochs: 50
        batch_size: 256
        learning_rate: 0.00001
        optimizer: adam
        weight_decay: 0
        schedule: constant
        mixed_precision: true
      ablations:
        epochs: 50
        batch_size: 256
        learning_rate: 0.0001
        optimizer: adam
        weight_decay: 0
        schedule: constant
        mixed_precision: true
    belief:
      count: 1
      width: 512
      dropout: 0.5
      training: {epochs: 15, batch_size: 256, learning_rate: 0.001, weight_decay: 1, mixed_precision: true}
    tables: {targets: [1, 2.5, 5], relative: false}
    plan: {budget: 10%, target_mae: null, confidence: 0.9, certified: false, tries: 3}
