defaults:
  - parts/common
  - parts/run
  - parts/detector
  - _self_

checkpoint: null  # a trained head, owner/name on the Hub, or an exported model.onnx; null: the ready model
input: ???  # a scene file; or an image, a directory or a video, for which the detector defaults to facebook/detr-resnet-50:576
top: 100  # the maximum number of triplets per image; null: all
k: 1  # the maximum number of predicates per pair
subjects: null  # score only the pairs whose subject has one of these labels, as in [person]
objects: null  # likewise for the object; with either, or predicates, matches.csv ranks the images
predicates: null  # the predicates to score, as in [ride,"look at"]; the ready model accepts any; null: the head's
min_score: null  # the minimum score of a triplet
balance: 0.0  # 0 to 1: favours rare predicates
pictures: false  # true, or a subset of [scene, graph, pair, attention]; svg adds the graph as SVG
precision: auto  # bf16 where the hardware supports it natively; 32 or bf16 forces one
frame_stride: 1  # of a video, predict every Nth frame
pixels: null  # false: the ready model uses only labels and boxes
device: null  # null: a GPU if there is one
devices: 1  # the GPUs, or CPU processes, that share the input; srun and torchrun decide it themselves
