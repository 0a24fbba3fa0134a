"""Create a SageMaker endpoint from one of our images, and ask it a question. It costs money until it is deleted."""

import argparse
import json

import boto3


def create(name: str, image: str, role: str, model: str, instance: str) -> None:
    sagemaker = boto3.client("sagemaker")
    # SageMaker checks who asks, and doesn't pass an API key on.
    environment = {"OPTIMUM_EXT_SERVE_MODEL": model, "OPTIMUM_EXT_SERVE_NO_API_KEY": "true"}
    container = {"Image": image, "Environment": environment}
    sagemaker.create_model(ModelName=name, ExecutionRoleArn=role, PrimaryContainer=container)
    variant = {"VariantName": "all", "ModelName": name, "InstanceType": instance, "InitialInstanceCount": 1}
    variant["ContainerStartupHealthCheckTimeoutInSeconds"] = 1800
    sagemaker.create_endpoint_config(EndpointConfigName=name, ProductionVariants=[variant])
    sagemaker.create_endpoint(EndpointName=name, EndpointConfigName=name)
    sagemaker.get_waiter("endpoint_in_service").wait(EndpointName=name)


def ask(name: str, question: str) -> str:
    body = json.dumps({"messages": [{"role": "user", "content": question}], "max_tokens": 64})
    runtime = boto3.client("sagemaker-runtime")
    response = runtime.invoke_endpoint(EndpointName=name, ContentType="application/json", Body=body)
    return json.load(response["Body"])["choices"][0]["message"]["content"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--image", required=True, help="The image's address in ECR.")
    parser.add_argument("--role", required=True, help="The ARN of a role that SageMaker may assume.")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct", help="A checkpoint or an artifact.")
    parser.add_argument("--instance", default="ml.c7i.2xlarge")
    parser.add_argument("--name", default="optimum-ext")
    arguments = parser.parse_args()
    create(**vars(arguments))
    print(ask(arguments.name, "Why is the sky blue?"))


if __name__ == "__main__":
    main()
