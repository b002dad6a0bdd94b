apiVersion: v2
name: benthic
description: An inference server for the DeepSeek family, and a drop-in successor to text-generation-inference
type: application
version: 0.1.0
appVersion: 0.1.0
# For the label that gives a StatefulSet's pod its index.
kubeVersion: ">=1.28.0-0"
