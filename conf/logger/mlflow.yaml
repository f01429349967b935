_target_: pytorch_lightning.loggers.MLFlowLogger
experiment_name: vrdzoo  # the MLflow experiment
run_name: null  # null: the name of the run directory
tracking_uri: ${oc.env:MLFLOW_TRACKING_URI,sqlite:///mlflow.db}  # the default store of `mlflow ui`
